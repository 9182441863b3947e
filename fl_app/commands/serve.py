"""fl-app serve KIT

Run a deployment's server from its kit until it is stopped: Flower's SuperLink on loopback, and
nginx as the only way in. The kit's `start` runs this command.

  fl-app serve kits/server
"""

from pathlib import Path

from fl_app.errors import UserError
from fl_app.log import print_log


def main(arguments: list[str]) -> None:
    """Run the server."""
    if len(arguments) != 1:
        raise UserError("Give the folder of the server's kit, as in: fl-app serve kits/server")
    from fl_app.deployment.serving import serve

    print_log()
    serve(Path(arguments[0]).expanduser().resolve())
