"""The model that each client ends with, where a learner gives each its own."""

import re
from pathlib import Path

from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.learners.node_evaluation import learner_at
from fl_app.log import log
from fl_app.protocol.query import Arrays
from fl_app.protocol.shard import Shard

MOST_CLIENTS = 1000  # that get a folder each
_UNSAFE = re.compile(r"[^\w -]")  # in a folder's name


def save_personal_models(shard: Shard, state: Arrays, margin: float) -> None:
    """Write a model folder for each of the node's clients, named after it."""
    folders = _folders(shard)
    if not folders:
        return
    roles = shard.population.dataset.roles
    spec = ModelSpec.of(shard.plan.settings, roles, shard.plan.schema, margin)
    modules = learner_at(shard).personal_models(state, shard, shard.clients)
    for folder, module in zip(folders, modules, strict=True):
        Model(spec, module).save(folder)
    if shard.clients.start == 0:
        log.info("Each client's own model is in %s", shard.folder)


def model_for_site(shard: Shard, shared: Model) -> Model:
    """The saved personal model of a site that is one client, and otherwise the shared one."""
    folders = _folders(shard)
    if len(folders) != 1:
        return shared
    return Model.load(folders[0], trusted=(shared.spec.task.target, shared.spec.model.target))


def _folders(shard: Shard) -> list[Path]:
    """For each of the node's clients, or none."""
    population = shard.population
    if not (learner_at(shard).is_personal and shard.folder):
        return []
    if population.cases_are_clients or population.clients > MOST_CLIENTS:
        return []
    names = [_UNSAFE.sub("-", population.name(client))[:50] for client in range(population.clients)]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{name} {number}" for number, name in enumerate(names, 1)]
    return [shard.folder / names[client] for client in shard.clients]
