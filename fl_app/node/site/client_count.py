"""The number of clients that a site tells the server."""

import numpy as np

from fl_app.config.fields import Frozen
from fl_app.node.site import ledger
from fl_app.node.site.policy import Site
from fl_app.node.site.stored import read_stored, write_stored
from fl_app.privacy.introduction import clients_release
from fl_app.privacy.noise import noised
from fl_app.protocol.shard import Shard


class _Told(Frozen):
    classes: tuple[str, ...] | None = None  # only in a run that 0.2.0 began
    clients: int | None = None


def told_count(site: Site, shard: Shard) -> int:
    """Under dp=client the exact number would show that a client is there, so it is noised.

    A repeated greeting gets the same answer, and so costs nothing.
    """
    dp = shard.plan.settings.dp
    if dp.name != "client" or not shard.population.dataset.roles.client:
        return 1
    path = site.run_folder(shard.plan.run) / "introduction.json"
    told = read_stored(path, _Told)
    if told and told.clients:
        return told.clients
    release = clients_release(dp)
    ledger.charge(site, shard.plan, [release])
    count = max(1, round(noised(np.array([len(shard.trainers)]), release.multiplier)[0]))
    write_stored(path, _Told(clients=count))
    return count
