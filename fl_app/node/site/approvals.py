"""What a site's owner has agreed to, and what waits for the owner.

The owner approves the site's contract and its roster once, and after that only what changes. A
failure on the site's rows stops the site until the owner has seen it.
"""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import model_validator

from fl_app.config.fields import Frozen
from fl_app.config.older_formats import upgraded_approvals
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.node.site.guarantee import guarantee
from fl_app.node.site.policy import Site
from fl_app.node.site.site_contract import SiteContract, keep_contract
from fl_app.node.site.stored import now, read_stored, write_stored
from fl_app.privacy import signing
from fl_app.protocol.manifest import Manifest
from fl_app.protocol.messages import Plan, Refusal

_FILE = "approvals.json"
# A server writes much of what is approved, so it could search for two things with one id. That
# halves the bits.
_ID_BYTES = 25
_FAILED = "a run has failed on its rows"


class AwaitsApproval(Exception):
    """The run may go on once the site's owner has approved it. The text goes to the server."""


class Change(Frozen):
    """One thing that the owner is shown. None means that there was, or will be, no such thing."""

    subject: str
    before: str | None
    after: str | None

    @property
    def text(self) -> str:
        """What it will be, and what it was if that differs."""
        was = f" (was: {self.before})" if self.before not in (None, self.after) else ""
        return (self.after or "no longer") + was


class Review(Frozen):
    """All that `fl-app approve` shows. A part that needs no decision is empty."""

    id: str = ""
    reason: str
    public: tuple[Change, ...] = ()  # what becomes public
    roster: tuple[Change, ...] = ()  # each site's fingerprint
    roster_code: str | None = None  # the same at every site that is shown the same roster
    guarantee: tuple[str, ...] = ()
    settings: tuple[tuple[str, str], ...] = ()  # of the run, if the site approves each one
    failure: str | None = None  # may quote the site's data


class Approval(Frozen):
    """What the owner was shown, and when the owner agreed or declined."""

    time: datetime
    review: Review
    declined: bool = False


class _Terms(Frozen):
    contract: SiteContract | None = None
    peers: dict[str, str] | None = None  # the sites' public keys, by name
    guarantee: tuple[str, ...] = ()
    shares_risk: bool = False  # whether the guarantee has told of it
    run: str | None = None  # the id of a manifest that may start once


class _Pending(Frozen):
    review: Review
    terms: _Terms  # that hold once it is approved
    declined: bool = False


class _Approvals(Frozen):
    format: Literal[3] = 3
    terms: _Terms = _Terms()
    pending: _Pending | None = None  # only the latest, so that a server cannot pile them up
    failure: Review | None = None
    history: tuple[Approval, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, values: Any) -> Any:
        return upgraded_approvals(values)


def waiting(folder: Path) -> Review | None:
    """What waits for the owner of the site with this folder."""
    approvals = _load(folder)
    pending = approvals.pending
    return approvals.failure or (pending.review if pending and not pending.declined else None)


def declined(folder: Path) -> Review | None:
    """The latest request, if the owner has declined it. It can still be approved."""
    pending = _load(folder).pending
    return pending.review if pending and pending.declined else None


def history(folder: Path) -> tuple[Approval, ...]:
    """Every answer of the owner, the oldest first."""
    return _load(folder).history


def approve(folder: Path, id: str) -> None:
    """Agree to what waits under this id, or was declined under it."""
    with _locked(folder):
        review, approvals = _named(waiting(folder) or declined(folder), id), _load(folder)
        approvals = approvals.but(history=(*approvals.history, Approval(time=now(), review=review)))
        if approvals.failure:
            approvals = approvals.but(failure=None)
        elif approvals.pending and approvals.pending.terms.contract:
            keep_contract(folder, approvals.pending.terms.contract)
            approvals = approvals.but(terms=approvals.pending.terms, pending=None)
        write_stored(folder / _FILE, approvals)


def decline(folder: Path, id: str) -> None:
    """Refuse what waits under this id. A run that asks for the same then ends at once."""
    with _locked(folder):
        review, approvals = _named(waiting(folder), id), _load(folder)
        if approvals.failure or not approvals.pending:
            raise UserError("A failure cannot be declined; the site rests until it is approved.")
        answer = Approval(time=now(), review=review, declined=True)
        pending = approvals.pending.but(declined=True)
        history = (*approvals.history, answer)
        write_stored(folder / _FILE, approvals.but(pending=pending, history=history))


def require(site: Site, plan: Plan, contract: SiteContract, *, begin: bool) -> None:
    """Return only if the owner has agreed to a new run. One that `begin`s uses its approval up."""
    with _locked(site.folder):
        approvals = _load(site.folder)
        terms, manifest = approvals.terms, Manifest.of(plan)
        is_this_run = terms.run == manifest.id
        of_roster = _roster_change(terms.peers, plan)
        reasons = [
            terms.contract != contract and "the run needs a changed contract",
            of_roster,
            plan.settings.share_risk and not terms.shares_risk and "the run shares risk",
            site.approve_runs and not is_this_run and "it approves each run",
        ]
        if not any(reasons):
            if begin and is_this_run:
                write_stored(site.folder / _FILE, approvals.but(terms=terms.but(run=None)))
            return
        reason = " and ".join(text for text in reasons if text)
        if terms.contract is None:
            reason = "it has not approved a contract yet"
        wanted = _Terms(
            contract=contract,
            # Sites may stay away from a private run, which does not take them off the roster.
            peers=plan.peers if of_roster else terms.peers,
            guarantee=guarantee(site, contract),
            shares_risk=bool(site.share_risk),
            run=manifest.id if site.approve_runs else None,
        )
        pending = _Pending(review=_review(reason, terms, wanted, manifest), terms=wanted)
        if approvals.pending == pending.but(declined=True):
            raise Refusal("its owner has declined what the run asks for")
        if approvals.pending != pending:
            write_stored(site.folder / _FILE, approvals.but(pending=pending))
            _tell_owner(site, reason)
    raise _awaits(site, reason)


def stop(site: Site, run: str, error: Exception) -> None:
    """Answer nothing more until the owner has seen this error.

    Whether a run fails can depend on a single row, and no noise covers that.
    """
    failure = f"Run {run} failed at {now():%Y-%m-%d %H:%M:%S} UTC: {error or repr(error)}"
    with _locked(site.folder):
        review = _with_id(Review(reason=_FAILED, failure=failure))
        write_stored(site.folder / _FILE, _load(site.folder).but(failure=review))
    _tell_owner(site, _FAILED)


def is_stopped(site: Site) -> bool:
    """Whether there is a failure that the owner has not seen."""
    return bool(_load(site.folder).failure)


def check_not_stopped(site: Site) -> None:
    """Wait while the site is stopped."""
    if is_stopped(site):
        raise _awaits(site, _FAILED)


def _named(review: Review | None, id: str) -> Review:
    if not review or review.id != id.upper():
        raise UserError(f"Nothing with id={id} waits; look again at what does.")
    return review


def _roster_change(approved: dict[str, str] | None, plan: Plan) -> str | None:
    if not plan.peers.items() <= (approved or {}).items():
        return "the roster has a new site or a new key"
    if plan.peers != approved and not plan.protection.survives_departures:
        return "a site has left the roster"
    return None


def _review(reason: str, old: _Terms, new: _Terms, manifest: Manifest) -> Review:
    """Everything the first time, and later what has changed."""
    assert new.contract and new.peers
    facts = _changes(old.contract.facts() if old.contract else {}, new.contract.facts())
    review = Review(
        reason=reason,
        public=tuple(change for change in facts if change.before != change.after),
        guarantee=tuple(sentence for sentence in new.guarantee if sentence not in old.guarantee),
        settings=tuple(manifest.lines()) if new.run else (),
    )
    if new.peers != old.peers or not old.contract:
        roster = _changes(_fingerprints(old.peers or {}), _fingerprints(new.peers))
        review = review.but(roster=roster, roster_code=signing.roster_code(new.peers))
    return _with_id(review, new.model_dump_json())


def _changes(before: dict[str, str], after: dict[str, str]) -> tuple[Change, ...]:
    return tuple(
        Change(subject=subject, before=before.get(subject), after=after.get(subject))
        for subject in after | before
    )


def _fingerprints(peers: dict[str, str]) -> dict[str, str]:
    return {name: signing.fingerprint(key) for name, key in peers.items()}


def _with_id(review: Review, terms: str = "") -> Review:
    text = json.dumps([review.model_dump_json(), terms])
    return review.but(id=signing.fingerprint(text, _ID_BYTES))


def _tell_owner(site: Site, reason: str) -> None:
    log.warning("This site waits, because %s. See: fl-app approve %s", reason, site.folder)


def _awaits(site: Site, reason: str) -> AwaitsApproval:
    return AwaitsApproval(f"{site.name} waits for its owner's `fl-app approve`: {reason}.")


def _load(folder: Path) -> _Approvals:
    return read_stored(folder / _FILE, _Approvals) or _Approvals()


def _locked(folder: Path) -> FileLock:
    return FileLock(folder / ".approvals.lock")
