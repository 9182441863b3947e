"""A workload as a stock Flower app: a message per client, and Flower's own FedAvg.

There is a SuperNode for each place in the cohort. One for each of 4,000 clients is far slower.
"""

import time
from functools import cache

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from job import Job
from torch import nn

client = ClientApp()
server = ServerApp()


@cache
def load(folder: str) -> tuple[Job, nn.Module]:
    """Once for each of Ray's workers, not for each message."""
    job = Job(folder)
    return job, job.network()


@client.train()
def train(message: Message, context: Context) -> Message:
    job, network = load(context.run_config["folder"])
    cohort = job.cohorts[message.content["config"]["server-round"] - 1]
    inputs, labels = job.rows(cohort[context.node_config["partition-id"]])
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(network.parameters(), lr=job.plan["lr"])
    for _ in range(job.plan["epochs"]):
        for batch in torch.randperm(len(labels)).split(job.plan["batch_size"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs[batch]), labels[batch]).backward()
            optimizer.step()
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    job, network = load(context.run_config["folder"])
    # FedAvg's own wait for the nodes looks only once a second.
    while len(list(grid.get_node_ids())) < job.plan["cohort"]:
        time.sleep(0.05)
    result = FedAvg(fraction_evaluate=0.0).start(
        grid,
        ArrayRecord(network.state_dict()),
        num_rounds=job.plan["rounds"],
        evaluate_fn=lambda round_, arrays: job.tick(),
    )
    network.load_state_dict(result.arrays.to_torch_state_dict())
    job.finish(network)
