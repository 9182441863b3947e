"""The Flower ClientApp."""

import json

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fl_app.garbage import collecting_seldom
from fl_app.log import print_records

app = ClientApp()


@app.query("hello")
@app.query("sum")
@app.query("deliver")
@collecting_seldom()
def _handle(message: Message, context: Context) -> Message:
    """Answer each of the message types in `protocol.messages.Ask`."""
    # Flower also imports this module before it starts Ray, which should not wait for PyTorch.
    from fl_app.node.handler import answer

    settings = json.loads(str(context.run_config.get("settings", "{}")))
    if settings.get("runtime") == "simulation":
        print_records()  # Ray passes this worker's output on to our own command
    return answer(message, context)
