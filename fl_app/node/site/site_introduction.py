"""The class names and the number of clients that a site tells the server."""

from pathlib import Path

import numpy as np

from fl_app.config.fields import Frozen
from fl_app.data.splits import Split
from fl_app.node.site import ledger
from fl_app.node.site.policy import Site
from fl_app.node.site.stored import read_stored, write_stored
from fl_app.privacy.introduction import clients_release, common_names, names_releases
from fl_app.privacy.noise import noised
from fl_app.protocol.shard import Shard


class Introduction(Frozen):
    """What has been drawn for one run. None has not been asked for yet."""

    classes: tuple[str, ...] | None = None
    clients: int | None = None


def class_names(site: Site, shard: Shard) -> tuple[str, ...]:
    """The names that are common at the site. A stray value stays here."""
    dp = shard.plan.settings.dp
    names = shard.population.task.names(shard.population.rows)
    if not dp.on:
        counts = np.bincount(names.codes[names.codes >= 0], minlength=len(names.categories))
        return tuple(sorted(names.categories[counts >= site.min_count]))

    told = _told(site, shard)
    if told.classes is None:
        ledger.charge(site, shard.plan, names_releases(dp))
        population = shard.population
        several_rows = population.rows.cases is not None or population.dataset.roles.entity
        one_each = dp.name == "record" and not several_rows
        common = common_names(names.codes, _units(shard), one_each, dp)
        told = _remember(site, shard, told.but(classes=tuple(sorted(names.categories[common]))))
    return told.classes or ()


def client_count(site: Site, shard: Shard) -> int:
    """Under dp=client the exact number would show that a client is there, so it is noised."""
    dp = shard.plan.settings.dp
    if dp.name != "client" or not site.data.client:
        return 1
    told = _told(site, shard)
    if told.clients is None:
        release = clients_release(dp)
        ledger.charge(site, shard.plan, [release])
        count = noised(np.array([len(shard.trainers)]), release.multiplier)[0]
        told = _remember(site, shard, told.but(clients=max(1, round(count))))
    return told.clients or 1


def _units(shard: Shard) -> np.ndarray:
    """Each row's protected unit. Only a client has rows in more than one split."""
    by_split = [shard.units(shard.rows(split)) for split in Split]
    if shard.plan.settings.dp.name == "client":
        return np.concatenate(by_split)
    return np.concatenate([len(Split) * units + n for n, units in enumerate(by_split)])


def _told(site: Site, shard: Shard) -> Introduction:
    """A repeated greeting gets the same answer, and so costs nothing."""
    return read_stored(_path(site, shard), Introduction) or Introduction()


def _remember(site: Site, shard: Shard, told: Introduction) -> Introduction:
    write_stored(_path(site, shard), told)
    return told


def _path(site: Site, shard: Shard) -> Path:
    return site.run_folder(shard.plan.run) / "introduction.json"
