"""What a node tells the server in the clear, as a run begins."""

import numpy as np

from fl_app.config.data import SHARED_ROLES, Data, Tag, tagged
from fl_app.config.fields import Frozen
from fl_app.node.site import admission, ledger
from fl_app.node.site.identity import signing_key
from fl_app.node.site.policy import Site
from fl_app.node.site.stored import read_stored, write_stored
from fl_app.privacy import signing
from fl_app.privacy.noise import noised
from fl_app.protocol.manifest import Manifest
from fl_app.protocol.messages import Hello, Request
from fl_app.protocol.shard import Shard


class _Introduction(Frozen):
    """The noised answers of a site's greeting, which it keeps for the run."""

    classes: tuple[str, ...] | None = None  # only in a run that 0.2.0 began
    clients: int | None = None


def simulated_hello(shard: Shard, nodes: int, masking_key: str) -> Hello:
    """From one of the `nodes` of a simulation, which have nothing to hide from the server."""
    dataset = shard.population.dataset
    return Hello(
        name=shard.name,
        nodes=nodes,
        clients=len(shard.clients),
        trainers=len(shard.trainers),
        columns=shard.population.rows.columns,
        classes=dataset.classes,
        roles=dataset.roles.but(path=None),
        profiles=dataset.profiles,
        key=masking_key,
    )


def first_hello(site: Site) -> Hello:
    """From a site that has not seen the run's roster yet. It says nothing about the data."""
    identity = signing.public_key(signing_key(site))
    return Hello(name=site.name, nodes=None, identity=identity, min_count=site.min_count)


def signed_hello(site: Site, shard: Shard, request: Request, masking_key: str) -> Hello:
    """From a site that has accepted the run's manifest. It tells only what its contract holds."""
    plan = shard.plan
    contract = admission.contract_of(site, plan)
    public = {*tagged(Tag.MODEL), *SHARED_ROLES, "contracts"}
    roles = Data(**shard.population.dataset.roles.model_dump(include=public))
    # Of a column that is left out, the owner has approved only the name.
    contracts = tuple(one for one in roles.contracts if one.key not in contract.left_out)
    profiles = {key: one for key, one in contract.profiles.items() if key not in contract.left_out}
    statement = Manifest.of(plan).statement(plan.run, site.name, masking_key)
    hello = first_hello(site).but(
        columns=shard.population.rows.columns,
        classes=contract.classes if request.names else (),
        roles=roles.but(contracts=contracts),
        left_out=contract.left_out,
        profiles=profiles,
        key=masking_key,
        signature=signing.sign(signing_key(site), statement),
    )
    if plan.protection.exact:
        return hello.but(clients=len(shard.clients), trainers=len(shard.trainers))
    if request.clients:
        count = _noised_clients(site, shard)
        return hello.but(clients=count, trainers=count)
    return hello


def _noised_clients(site: Site, shard: Shard) -> int:
    """Under dp=client the exact number would show that a client is there, so it is noised.

    A repeated greeting gets the same answer, and so costs nothing.
    """
    release = shard.protection.greeting_release()
    if not (release and shard.population.dataset.roles.client):
        return 1
    path = site.run_folder(shard.plan.run) / "introduction.json"
    told = read_stored(path, _Introduction)
    if told and told.clients:
        return told.clients
    ledger.charge(site, shard.plan, [release])
    count = max(1, round(noised(np.array([len(shard.trainers)]), release.multiplier)[0]))
    write_stored(path, _Introduction(clients=count))
    return count
