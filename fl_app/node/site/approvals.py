"""Whom a site trains with, and which runs its owner has agreed to.

A site pins its peers' keys at its first run. Any other roster waits for the owner.
"""

from pathlib import Path
from typing import NoReturn

from filelock import FileLock

from fl_app.config.fields import Frozen
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.node.site import probes
from fl_app.node.site.policy import Site
from fl_app.node.site.stored import read_stored, write_stored
from fl_app.privacy import signing
from fl_app.protocol.manifest import Manifest, describe_peers
from fl_app.protocol.messages import Plan, Refusal

_TRUST = "approvals.json"
_MANIFEST = "manifest.json"


class AwaitsApproval(Exception):
    """The run may go on once the site's owner has approved it. The text goes to the server."""


class Pending(Frozen):
    """A run that waits for `fl-app approve`."""

    id: str
    reason: str
    manifest: Manifest
    begun: bool = False  # then approving lets it go on, and lets no other run start


class _Trust(Frozen):
    format: int = 2
    peers: dict[str, str] | None = None  # the pinned public keys, by name
    pending: Pending | None = None  # only the latest, so that a server cannot pile them up
    approved: str | None = None  # the id of a manifest that may start once


def admit(site: Site, plan: Plan, identity: str, *, begin: bool) -> Manifest:
    """The run's manifest, if this site takes part under it. With `begin` it is final."""
    manifest = Manifest.of(plan)
    if manifest.peers.get(site.name) != identity:
        raise Refusal("the run's roster does not list its own key")
    if len(set(manifest.peers.values())) < len(manifest.peers):
        # One site under many names would thin the noise that each of the others adds.
        raise Refusal("the run's roster lists one key under several names")
    path = site.run_folder(plan.run) / _MANIFEST
    known = read_stored(path, Manifest)
    if known and not known.describes(plan):
        raise Refusal("the run's settings or roster have changed since it began")
    private = plan.settings.dp.on
    complaint = probes.complaint(site.folder) if private else None
    if complaint:
        with _locked(site.folder):
            trust = _trust(site.folder)
            reasons = complaint, _why_ask(site, trust, manifest, private)
            _wait(site, trust, manifest, " and ".join(filter(None, reasons)), begun=bool(known))
    if known is None:
        _check_approved(site, manifest, private, use_up=begin)
        if begin:
            write_stored(path, manifest)
    return manifest


def pending(folder: Path) -> Pending | None:
    """What waits for the owner of the site with this folder."""
    return _trust(folder).pending


def approve(folder: Path, id: str) -> None:
    """Let the waiting run with this id start, and pin its roster."""
    with _locked(folder):
        waiting = pending(folder)
        if not waiting or waiting.id != id.upper():
            raise UserError(f"No run with id={id} waits; look again without id=.")
        peers, pinned = waiting.manifest.peers, _trust(folder).peers or {}
        private = waiting.manifest.settings["dp"]["name"] != "none"
        if private and peers.items() <= pinned.items():
            peers = pinned  # sites may stay away from a private run, which does not unpin them
        approved = None if waiting.begun else waiting.id
        write_stored(folder / _TRUST, _Trust(peers=peers, approved=approved))
        probes.forget(folder)


def _check_approved(site: Site, manifest: Manifest, private: bool, use_up: bool) -> None:
    with _locked(site.folder):
        trust = _trust(site.folder)
        if trust.approved == manifest.id:
            if use_up:
                write_stored(site.folder / _TRUST, trust.but(approved=None))
            return
        reason = _why_ask(site, trust, manifest, private)
        if reason:
            _wait(site, trust, manifest, reason)
        if trust.peers is None:
            write_stored(site.folder / _TRUST, trust.but(peers=manifest.peers))
            log.warning(
                "This site now trains only with these: %s. Check each fingerprint with that "
                "site's owner, and not through the server.",
                describe_peers(manifest.peers),
            )


def _why_ask(site: Site, trust: _Trust, manifest: Manifest, private: bool) -> str | None:
    if trust.peers is None:
        others = [key for name, key in manifest.peers.items() if name != site.name]
        expected = {fingerprint.upper() for fingerprint in site.peers}
        if expected and not expected.issuperset(map(signing.fingerprint, others)):
            return "the roster has a site whose fingerprint is not among its `peers`"
    elif not manifest.peers.items() <= trust.peers.items():
        return "the roster has a new site or a new key"
    elif manifest.peers != trust.peers and not private:
        # Exact totals with and without a site differ by that site's own part.
        return "a site has left the roster"
    return "it approves each run" if site.approve_runs else None


def _wait(
    site: Site, trust: _Trust, manifest: Manifest, reason: str, begun: bool = False
) -> NoReturn:
    waiting = Pending(id=manifest.id, reason=reason, manifest=manifest, begun=begun)
    if trust.pending != waiting:
        write_stored(site.folder / _TRUST, trust.but(pending=waiting))
        log.warning("A run waits, because %s. See it with: fl-app approve %s", reason, site.folder)
    raise AwaitsApproval(f"{site.name} waits for its owner's `fl-app approve`: {reason}.")


def _trust(folder: Path) -> _Trust:
    return read_stored(folder / _TRUST, _Trust) or _Trust()


def _locked(folder: Path) -> FileLock:
    return FileLock(folder / ".approvals.lock")
