"""fl-app console [KIT | FOLDER] [port=8765]

Pages for a browser. At a site: what waits for approval, the budget, the models with their
scorecards, and the record for an auditor. At the server: the sites, the runs as they go, and the
agreed columns. Without a kit: the results in outputs/, or in FOLDER, with their reports.
It listens on loopback only, and the address that it prints holds its token.

  fl-app console kits/alder
  fl-app console port=0
"""

import secrets
import socket
from pathlib import Path

from fl_app.commands.arguments import listening, options, path_of, role_of
from fl_app.errors import UserError

_HOST = "127.0.0.1"


def main(arguments: list[str]) -> None:
    """Serve until it is interrupted."""
    folder = path_of("outputs")
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_dir()):
        folder, arguments = path_of(arguments[0]), arguments[1:]
        if not folder.is_dir():
            raise UserError(f"{folder} is neither a kit nor a folder of results.")
    port = options(arguments, [], ["port"]).get("port") or "8765"
    with listening(_HOST, port) as listener:
        _serve(folder, listener)


def _serve(folder: Path, listener: socket.socket) -> None:
    import uvicorn

    from fl_app.console.console_app import make_console

    token = secrets.token_urlsafe(32)
    config = uvicorn.Config(
        make_console(folder, role_of(folder), token),
        log_level="warning",
        access_log=False,  # it would hold the token
        ws="none",
        server_header=False,
        proxy_headers=False,
    )
    address = f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}"
    print(f"Open {address}\nKeep the address to yourself. Ctrl-C ends the console.", flush=True)
    uvicorn.Server(config).run([listener])
