"""Flower's own FedAvg, training and evaluating without protection.

Its rows are random tensors, which spares it the reading of a file.
"""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

client = ClientApp()
server = ServerApp()
network = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2))


def loss(rows: int) -> torch.Tensor:
    return nn.functional.cross_entropy(network(torch.randn(rows, 32)), torch.randint(2, [rows]))


@client.train()
def train(message: Message, context: Context) -> Message:
    print("Training round", flush=True)
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    for _ in range(12):
        optimizer.zero_grad()
        loss(32).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": 12 * 32})
    content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    metrics = MetricRecord({"num-examples": 50, "loss": loss(50).item()})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    sites, rounds = context.run_config["sites"], context.run_config["rounds"]
    strategy = FedAvg(min_train_nodes=sites, min_evaluate_nodes=sites, min_available_nodes=sites)
    strategy.start(grid, ArrayRecord(network.state_dict()), num_rounds=rounds)
