"""Time a deployed round beside a stock Flower app's, on one SuperLink behind its proxy.

python -m benchmarks.deployed [ROUNDS]

A round lasts from one training message at a site to the next, so it includes evaluation.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from fl_app.deployment import kits
from fl_app.runtimes import services

HERE = Path(__file__).parent
BANKS = HERE.parent / "data" / "banks"
NAMES = ("alder", "birch", "cedar")


@contextmanager
def running(*command: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def moments(process: subprocess.Popen, text: str) -> Iterator[float]:
    for line in process.stdout:
        if text in line:
            yield time.monotonic()
    raise SystemExit(f"{process.args[0]} ended early.")


def report(name: str, site: subprocess.Popen, rounds: int, *command: object) -> None:
    with running(*command) as run:
        starts = list(islice(moments(site, "Training round"), rounds + 1))
        run.communicate()
    seconds = [after - before for before, after in pairwise(starts)]
    middle = statistics.median(seconds)
    print(f"| {name} | {middle:.1f} | {min(seconds):.1f} to {max(seconds):.1f} |", flush=True)


def supernode(kit: Path, address: str) -> list[str]:
    config = f'name="{kit.name}" data.path="{BANKS / kit.name}.csv" data.label="fraud"'
    return [
        *("flower-supernode", f"--superlink={address}", f"--root-certificates={kit}/ca.crt"),
        *(f"--auth-supernode-private-key={kit}/site.key", f"--port={services.free_port()}"),
        f'--node-config={config} folder="{kit}"',
    ]


def main(folder: Path, rounds: int) -> None:
    os.environ.update(services.flower_environment(folder), OMP_NUM_THREADS="1")
    address = f"{services.HOST}:{services.free_port()}"
    kits.provision(folder, address, NAMES, {"data.label": "fraud"})
    ours = "fl-app", "train", "task=fraud", "runtime=deployment", f"rounds={rounds + 1}"
    stock = "flwr", "run", HERE / "deployed_stock", "deployment", "--stream"
    print("| app and nodes | median seconds a round | range |\n|---|---|---|")
    with running(folder / "server" / "start") as server:
        next(moments(server, "Sites can connect"))
        with ExitStack() as nodes:
            for name in NAMES:
                site = nodes.enter_context(running(folder / name / "start", f"{BANKS / name}.csv"))
            report("fl-app, secure, from the kits", site, rounds, *ours, f"output={folder}/a")
        with ExitStack() as nodes:
            for name in NAMES:
                site = nodes.enter_context(running(*supernode(folder / name, address)))
            report("fl-app, secure, on SuperNodes", site, rounds, *ours, f"output={folder}/b")
            config = f"rounds={rounds + 1} sites={len(NAMES)}"
            report("stock FedAvg, unprotected, on SuperNodes", site, rounds, *stock, "-c", config)


if __name__ == "__main__":
    with TemporaryDirectory(prefix="fl-app-benchmark-") as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 5)
