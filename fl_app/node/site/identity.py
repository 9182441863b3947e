"""A site's signing key, which it makes itself and which never leaves it."""

import os

from filelock import FileLock

from fl_app.errors import UserError
from fl_app.folder import drafted
from fl_app.node.site.ledger import SIGNING_KEY, open_ledger
from fl_app.node.site.policy import Site
from fl_app.privacy import signing

_KEY_BYTES = 32


def signing_key(site: Site) -> bytes:
    """The private key. The first call makes it, once the site has a ledger."""
    path = site.folder / SIGNING_KEY
    with FileLock(site.folder / ".signing.lock"):
        if not path.exists():
            open_ledger(site)
            with drafted(path) as file:
                os.fchmod(file.fileno(), 0o600)
                file.write(signing.new_key())
    key = path.read_bytes()
    if len(key) != _KEY_BYTES:
        raise UserError(f"{path} is damaged; restore it, or delete it and have the peers approve.")
    return key


def own_fingerprint(site: Site) -> str:
    """What the other sites' owners should see for this one."""
    return signing.fingerprint(signing.public_key(signing_key(site)))
