"""The Flower ClientApp."""

from flwr.clientapp import ClientApp

from fl_app.federation.node import answer
from fl_app.federation.protocol import Ask

app = ClientApp()
for ask in Ask:
    category, _, action = ask.partition(".")
    getattr(app, category)(action or "default")(answer)
