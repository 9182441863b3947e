"""The manifest of a deployed run: what every site signs, and what cannot change during it."""

import hashlib
import json
from functools import cached_property
from typing import Any, Self

from pydantic import ValidationError

from fl_app.config.fields import Frozen
from fl_app.config.settings import Settings
from fl_app.privacy import signing
from fl_app.protocol.messages import Plan, code_hash

# These concern the server's waiting and its files, and may change when a run is resumed.
_OPERATIONAL = {"num_nodes", "timeout", "deadline", "quorum", "target", "tracking", "device"}
# A server writes the manifests, so it could search for two with one id. That halves the bits.
_ID_BYTES = 25


class Manifest(Frozen):
    """The code, the settings and the roster of a run."""

    code: str
    settings: dict[str, Any]
    peers: dict[str, str]  # each site's public signing key, by its name

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """From the plan as the nodes get it."""
        # Without DP a finished run may be given more rounds.
        free = {*_OPERATIONAL, "rounds"} if plan.protection.exact else _OPERATIONAL
        settings = plan.settings.model_dump(mode="json", exclude=free)
        settings["split"].pop("found", None)  # which a run's first sums settle, once
        return cls(code=code_hash(), settings=settings, peers=plan.peers)

    def describes(self, plan: Plan) -> bool:
        """Whether the plan still has these settings and this roster.

        The code may have been upgraded since, so the settings are read as today's are: with the
        present names of classes, and the defaults of settings that were added.
        """
        try:
            settings = Settings.model_validate(
                plan.settings.model_dump(mode="json") | self.settings
            )
        except ValidationError:
            return False
        return Manifest.of(plan.but(settings=settings, peers=self.peers)) == Manifest.of(plan)

    @property
    def id(self) -> str:
        """By which an owner approves it."""
        return signing.fingerprint(self._text, _ID_BYTES)

    def lines(self) -> list[tuple[str, str]]:
        """For an owner to read: the sites, the code, and every setting that has a value."""
        lines = [(f"site {name}", signing.fingerprint(key)) for name, key in self.peers.items()]
        lines.append(("code", self.code))
        for name, value in self.settings.items():
            if isinstance(value, dict):
                given = {key: inner for key, inner in value.items() if inner not in (None, [])}
                value = " ".join(f"{key}={inner}" for key, inner in given.items())
            if value not in (None, [], ""):
                lines.append((name, str(value)))
        return lines

    def statement(self, run: str, site: str, masking_key: str) -> bytes:
        """What a site signs to say that this masking key is its own in this run."""
        digest = hashlib.sha256(self._text.encode()).hexdigest()
        return json.dumps(["fl-app masking key", digest, run, site, masking_key]).encode()

    @cached_property
    def _text(self) -> str:
        return json.dumps(self.model_dump(), sort_keys=True)
