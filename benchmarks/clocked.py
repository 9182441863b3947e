"""Train, and print the time and the memory at each round: `python -m benchmarks.clocked ...`.

Unlike the `seconds` of metrics.csv, the time between two of these includes validation and saving.
"""

import json
import sys
import time

import psutil
from flwr.app import Message

from fl_app.config.compose import compose
from fl_app.runtimes.local import LocalGrid
from fl_app.server.coordinator import coordinate


def tick(message: Message, reply: Message) -> None:
    """Print a line if the message belongs to a round."""
    if json.loads(str(message.content["ask"]["request"]))["round"]:
        print("tick", time.perf_counter(), psutil.Process().memory_info().rss)


if __name__ == "__main__":
    coordinate(LocalGrid(1, tick), compose(sys.argv[1:]))
