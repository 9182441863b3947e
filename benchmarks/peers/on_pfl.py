"""A workload on pfl: `python on_pfl.py FOLDER THREADS [ROUNDS]`."""

import sys
from functools import cache

import torch
from job import Job
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.algorithm.base import FederatedNNAlgorithm
from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.data.user_state import InMemoryUserStateStorage
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn


class Learner(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.network(inputs), labels)

    def metrics(self, inputs: Tensor, labels: Tensor) -> dict:
        """pfl always scores the first round's clients. Having no metric makes that free."""
        return {}


class Clock(TrainingProcessCallback):
    def __init__(self, job: Job) -> None:
        self._job = job

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self._job.tick()
        return False, Metrics()


def _algorithm(plan: dict, rounds: int) -> tuple[FederatedNNAlgorithm, NNAlgorithmParams]:
    common = {
        "central_num_iterations": rounds,
        "evaluation_frequency": plan["rounds"],
        "train_cohort_size": plan["cohort"],
        "val_cohort_size": None,
    }
    if plan["strategy"] == "fedavg":
        return FederatedAveraging(), NNAlgorithmParams(**common)
    # With the faster of its control variates, and the faster of its stores.
    return SCAFFOLD(), SCAFFOLDParams(
        **common,
        population=plan["clients"],
        use_gradient_as_control_variate=False,
        user_state_storage=InMemoryUserStateStorage(),
    )


def main(folder: str, threads: str, rounds: str = "") -> None:
    torch.set_num_threads(int(threads))
    job = Job(folder)
    plan, learner = job.plan, Learner(job.network())
    clients = FederatedDataset(
        cache(lambda client: Dataset(job.rows(client), user_id=str(client))),
        get_user_sampler("minimize_reuse", job.cohorts.ravel().tolist()),
    )
    model = PyTorchModel(learner, torch.optim.SGD, torch.optim.SGD(learner.parameters(), lr=1.0))
    algorithm, parameters = _algorithm(plan, int(rounds or plan["rounds"]))
    job.tick()
    algorithm.run(
        algorithm_params=parameters,
        backend=SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
        model=model,
        model_train_params=NNTrainHyperParams(
            local_num_epochs=plan["epochs"],
            local_learning_rate=plan["lr"],
            local_batch_size=plan["batch_size"],
        ),
        callbacks=[Clock(job)],
        send_metrics_to_platform=False,
    )
    job.finish(learner.network)


if __name__ == "__main__":
    main(*sys.argv[1:])
