"""fl-app endpoint run=RUN_DIR [port=8000] [host=127.0.0.1] [option=value ...]

Score rows over HTTP. POST /predict takes a JSON array of rows, and ?explain=3 adds reasons. There
are also GET /health, /metrics and /openapi.json. Any host but loopback needs a token of 16 or more
characters in FL_APP_TOKEN. A new model in RUN_DIR is taken up by itself. Payments and events
are remembered across restarts, in a database that memory=FILE can name. It also takes history=,
trust= and the data.* options of predict. docs/predicting.md has the details.

  fl-app endpoint run=outputs/fraud port=8000
"""

import gc
import os

from fl_app.commands.arguments import MODEL_OPTIONS, ModelOptions, listening, options, path_of
from fl_app.errors import UserError
from fl_app.log import log_event, print_log

_SHORTEST_TOKEN = 16


def main(arguments: list[str]) -> None:
    """Serve until it is interrupted."""
    given = options(arguments, ["run"], ["port", "host", "memory", *MODEL_OPTIONS])
    model = ModelOptions.of(given)

    import torch
    import uvicorn

    from fl_app.inference.endpoint.app import is_loopback, make_app
    from fl_app.inference.endpoint.connections import MOST_CONNECTIONS, Connection
    from fl_app.inference.endpoint.service import Service
    from fl_app.inference.history import StoredHistory

    host = given.get("host") or "127.0.0.1"
    token = os.environ.get("FL_APP_TOKEN")
    needs_token = bool(token) or not is_loopback(host)
    if needs_token and len(token or "") < _SHORTEST_TOKEN:
        raise UserError(
            f"Put a secret of {_SHORTEST_TOKEN} or more characters in FL_APP_TOKEN; only on "
            "loopback can the endpoint do without a token."
        )
    print_log()
    torch.set_num_threads(1)  # handing a few rows to other threads costs more than it saves
    memory = path_of(given["memory"]) if given.get("memory") else None
    service = Service(model.run, model.trusted, model.reading, model.history, memory)
    gc.freeze()  # so that no request waits while the collector walks through PyTorch
    config = uvicorn.Config(
        make_app(service, token),
        log_level="warning",
        access_log=False,
        http=Connection,
        ws="none",
        limit_concurrency=MOST_CONNECTIONS + 1,  # the first number that is refused
        server_header=False,
        proxy_headers=False,
    )
    with listening(host, given.get("port") or "8000") as listener:
        shown = f"[{host}]" if ":" in host else host
        log_event(f"Listening on http://{shown}:{listener.getsockname()[1]}")
        if isinstance(service.loaded.history, StoredHistory):
            log_event(f"The history is kept in {service.memory}")
        uvicorn.Server(config).run([listener])
