"""What both peers start from: a workload's encoded rows, and the same nn.Module as ours."""

import json
import time
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor, nn


class Job:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.plan = json.loads((self.folder / "plan.json").read_text())
        self._arrays = dict(np.load(self.folder / "rows.npz"))
        self.cohorts = self._arrays["cohorts"]  # (rounds, cohort) client numbers
        self._ticks: list[float] = []

    def network(self) -> nn.Module:
        arguments = dict(self.plan["model"])
        torch.manual_seed(0)
        return resolve_name(arguments.pop("_target_"))(**arguments)

    def rows(self, client: int) -> tuple[Tensor, Tensor]:
        own = slice(*self._arrays["bounds"][client : client + 2])
        inputs, labels = self._arrays["train_x"][own], self._arrays["train_y"][own]
        return torch.as_tensor(inputs), torch.as_tensor(labels)

    def tick(self) -> None:
        """Call this before the first round and after each one."""
        self._ticks.append(time.perf_counter())

    @torch.no_grad()
    def finish(self, network: nn.Module) -> None:
        logits = network.eval()(torch.as_tensor(self._arrays["test_x"]))
        labels = torch.as_tensor(self._arrays["test_y"])
        result = {
            "rounds": np.diff(self._ticks).tolist(),
            "parameters": sum(parameter.numel() for parameter in network.parameters()),
            "loss": nn.functional.cross_entropy(logits, labels).item(),
        }
        (self.folder / "peer.json").write_text(json.dumps(result))
