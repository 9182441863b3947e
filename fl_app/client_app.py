"""The Flower ClientApp."""

import json

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fl_app.log import print_records
from fl_app.protocol.messages import Ask

app = ClientApp()


def _handle(message: Message, context: Context) -> Message:
    # Flower also imports this module before it starts Ray, which should not wait for PyTorch.
    from fl_app.node.handler import answer

    settings = json.loads(str(context.run_config.get("settings", "{}")))
    if settings.get("runtime") == "simulation":
        print_records()  # Ray passes this worker's output on to our own command
    return answer(message, context)


for ask in Ask:
    category, _, action = ask.partition(".")
    register = getattr(app, category)(action or "default")
    register(_handle)
