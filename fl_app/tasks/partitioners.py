"""Cutting data into clients with a partitioner of flwr-datasets, which `_target_` names."""

import inspect

import numpy as np

from fl_app.config.settings import Component, Settings, resolve
from fl_app.errors import UserError
from fl_app.randomness import generator
from fl_app.tasks.task import build

NO_CLIENT = -1


def run_partitioner(labels: np.ndarray, settings: Settings) -> tuple[np.ndarray, int]:
    """Each unit's client or `NO_CLIENT`, and the number of clients, from (units,) label codes.

    The partitioner sees one column, `label`, in a seeded random order.
    """
    how = settings.partition
    assert how.target
    component = Component.model_validate(how.model_dump(exclude={"name"}))
    _refuse_unknown_keys(how.target, set(how.model_extra or ()))
    defaults = {
        "num_partitions": settings.num_clients or 2,
        "partition_by": "label",
        "seed": settings.seed,
    }
    unset = {key: value for key, value in defaults.items() if key not in component.model_dump()}
    partitioner = build(component, **unset)
    if not hasattr(partitioner, "load_partition"):
        raise UserError(f"partition._target_={how.target} is not a flwr-datasets partitioner.")

    import datasets  # comes with flwr-datasets, and takes a second to import

    order = generator(settings.seed, "partition").permutation(len(labels))
    owners = np.full(len(labels), NO_CLIENT)
    try:
        partitioner.dataset = datasets.Dataset.from_dict({"label": labels[order], "unit": order})
        clients = partitioner.num_partitions
        for client in range(clients):
            units = partitioner.load_partition(client).with_format("numpy")[:]["unit"].astype(int)
            if (owners[units] != NO_CLIENT).any():
                raise ValueError("it gives some rows to more than one client")
            owners[units] = client
    except (ValueError, KeyError) as error:
        reason = " ".join(str(error).split()).removesuffix(".")
        raise UserError(f"{how.target} cannot cut this data: {reason}.") from None
    return owners, clients


def _refuse_unknown_keys(target: str, keys: set[str]) -> None:
    unknown = sorted(keys - inspect.signature(resolve(target)).parameters.keys())
    if unknown:
        raise UserError(f"{target} takes no setting partition.{unknown[0]}; leave it out.")
