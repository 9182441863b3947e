"""The Flower ClientApp."""

from flwr.clientapp import ClientApp

from fl_app.node.handler import answer
from fl_app.protocol.messages import Ask

app = ClientApp()
for ask in Ask:
    category, _, action = ask.partition(".")
    getattr(app, category)(action or "default")(answer)
