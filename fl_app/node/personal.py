"""The model that each client ends with, where a learner gives each its own."""

import re

from fl_app.inference.model import Model, ModelSpec
from fl_app.learners.evaluation import learner_at
from fl_app.log import log
from fl_app.protocol.query import Arrays
from fl_app.protocol.shard import Shard

MOST_CLIENTS = 1000  # that get a folder each


def save_personal_models(shard: Shard, state: Arrays, margin: float) -> None:
    """Write a model folder for each of the node's clients, named after it."""
    learner = learner_at(shard)
    population = shard.population
    if not (learner.is_personal and shard.folder):
        return
    if population.cases_are_clients or population.clients > MOST_CLIENTS:
        return
    names = [population.name(client) for client in range(population.clients)]
    folders = [re.sub(r"[^\w -]", "-", name)[:50] for name in names]
    if len({folder.casefold() for folder in folders}) < len(folders):
        folders = [f"{folder} {number}" for number, folder in enumerate(folders, 1)]

    spec = ModelSpec.of(shard.plan.settings, population.dataset.roles, shard.plan.schema, margin)
    for client, module in zip(shard.clients, learner.personal_models(state, shard), strict=True):
        Model(spec, module).save(shard.folder / folders[client])
    if shard.clients.start == 0:
        log.info("Each client's own model is in %s", shard.folder)
