"""What a node tells the server in the clear."""

from fl_app.config.data import SHARED_ROLES, Data, Tag, tagged
from fl_app.node.site import introduction
from fl_app.node.site.identity import signing_key
from fl_app.node.site.policy import Site
from fl_app.privacy import signing
from fl_app.protocol.manifest import Manifest
from fl_app.protocol.messages import Hello, Request
from fl_app.protocol.shard import Shard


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
        key=masking_key,
    )


def first_hello(site: Site) -> Hello:
    """From a site that has not seen the run's roster yet. It says nothing about the data."""
    identity = signing.public_key(signing_key(site))
    return Hello(name=site.name, nodes=None, identity=identity, min_count=site.min_count)


def signed_hello(site: Site, shard: Shard, request: Request, masking_key: str) -> Hello:
    """From a site that has accepted the run's manifest."""
    plan, dataset = shard.plan, shard.population.dataset
    statement = Manifest.of(plan).statement(plan.run, site.name, masking_key)
    hello = first_hello(site).but(
        columns=shard.population.rows.columns,
        roles=Data(**dataset.roles.model_dump(include={*tagged(Tag.MODEL), *SHARED_ROLES})),
        left_out=() if plan.settings.dp.on else dataset.left_out,
        key=masking_key,
        signature=signing.sign(signing_key(site), statement),
    )
    if request.names:
        hello = hello.but(classes=introduction.class_names(site, shard))
    if not plan.settings.dp.on:
        return hello.but(clients=len(shard.clients), trainers=len(shard.trainers))
    if request.clients:
        count = introduction.client_count(site, shard)
        return hello.but(clients=count, trainers=count)
    return hello
