"""The start of a run: who takes part, and whether the run can work with them."""

import logging
from collections.abc import Mapping
from pathlib import Path

from flwr.serverapp import Grid

from fl_app.config.compose import for_classes
from fl_app.config.data import Data
from fl_app.config.overrides import key_of
from fl_app.config.settings import Settings, validate
from fl_app.data.columns import column_key
from fl_app.data.contracts import merged
from fl_app.data.labels import merge_parties, with_opposite
from fl_app.data.profiles import check_profiles, check_unchanged
from fl_app.errors import UserError
from fl_app.inference.saved_model import ModelSpec
from fl_app.learners.learner import learner_class
from fl_app.log import log, log_event
from fl_app.privacy.accounting import Release
from fl_app.privacy.protection import Protection, protection_of
from fl_app.protocol.counting import Census, CountRows
from fl_app.protocol.messages import Plan, Request
from fl_app.server.checkpoint import Agreement
from fl_app.server.federation import Federation
from fl_app.tasks.encoders.column import columns_of
from fl_app.tasks.file_agreement import check_columns, check_shared_classes
from fl_app.tasks.numeric_labels import NUMBER, has_quantity
from fl_app.tasks.task import build


def handshake(federation: Federation, resumed: Agreement | None = None) -> Census:
    """Settle who takes part, and count their rows."""
    settle(federation, resumed)
    return count_rows(federation)


def count_rows(federation: Federation) -> Census:
    """The rows of all nodes, as they are split now."""
    return Census(*federation.total(CountRows())["census"].tolist())


def settle(federation: Federation, resumed: Agreement | None = None, dry: bool = False) -> None:
    """Find the nodes, and settle the plan's settings and roster. This asks for no sum.

    The nodes of a `resumed` run are checked against those that it had: a total over other nodes
    would reveal the difference. A `dry` handshake spends no budget and waits for no approval.
    """
    nodes = federation.nodes
    nodes.gather()
    settings = _for_these_nodes(federation)
    federation.announce(federation.plan.but(settings=settings))
    if nodes.deployed:
        _check_deployment(settings)
        peers = {name: hello.identity for name, hello in nodes.hellos.items()}
        if resumed:
            _check_same_sites(list(peers), resumed, federation.protection)
            peers = resumed.peers or peers
        federation.announce(federation.plan.but(peers=peers))
        asked = _introduction(settings).but(clients=False) if dry else _introduction(settings)
        nodes.introduce(Request() if resumed else asked, wait=not dry)
    if not (resumed or dry):
        _choose_model(federation)

    check_columns({name: shared_columns(federation, name) for name in nodes.hellos})
    if nodes.deployed:
        told = {name: hello.classes for name, hello in nodes.hellos.items()}
        check_shared_classes(told, activities=bool(build(settings.task).own_classes))
    if not resumed:
        _compare_columns(federation)
    federation.announce(federation.plan.but(trainers=_trainers(federation, resumed)))


def shared_columns(federation: Federation, node: str) -> tuple[str, ...]:
    """A node's columns, without those that any node has left out as identifiers or trends."""
    hellos = federation.nodes.hellos
    left_out = {key for hello in hellos.values() for key in hello.left_out}
    return tuple(name for name in hellos[node].columns if column_key(name) not in left_out)


def shared_roles(federation: Federation) -> Data:
    """The roles of the server's model, with what the nodes' contracts do not disagree on."""
    roles = [hello.roles for hello in federation.nodes.hellos.values()]
    if not federation.nodes.deployed:
        return roles[0]
    return roles[0].but(contracts=merged([own.contracts for own in roles]))


def held_labels(federation: Federation) -> tuple[str, ...]:
    """The class names that the nodes have told, or `NUMBER` alone for a quantity."""
    hellos = federation.nodes.hellos
    with_numbers = [name for name, hello in hellos.items() if has_quantity(hello.roles)]
    if len(with_numbers) == len(hellos):
        return (NUMBER,)
    if with_numbers:
        raise UserError(
            f"The label is a quantity only at {', '.join(with_numbers)}; set task.predict=number "
            "or task.predict=class."
        )
    labels = merge_parties([hello.classes for hello in federation.nodes.hellos.values()])
    if not (federation.nodes.deployed and _introduction(federation.plan.settings).names):
        return labels
    labels = with_opposite(labels)
    if len(labels) < 2:
        found = f'only "{labels[0]}" is' if labels else "no class is"
        raise UserError(
            f"A site names only its common classes, and {found} common enough; declare them, as "
            "in data.classes=a,b."
        )
    return labels


def introduction_cost(federation: Federation) -> list[Release]:
    """What the sites of a new run have spent on their greetings."""
    release = federation.protection.greeting_release() if federation.nodes.deployed else None
    return [release] if release else []


def _compare_columns(federation: Federation) -> None:
    """Stop at a column that differs grossly from the other sites', or from that of `init=`."""
    nodes = federation.nodes
    names = shared_columns(federation, next(iter(nodes.hellos)))
    parties = {name: hello.profiles for name, hello in nodes.hellos.items()}
    labels = dict.fromkeys(hello.roles.label or "" for hello in nodes.hellos.values())
    check_profiles(parties, (*names, *labels), rows={})
    init = federation.plan.settings.init
    if init:
        columns = columns_of(ModelSpec.load(Path(init) / "model").agreed)
        earlier = {key: column.profile for key, column in columns.items()}
        for party, own in parties.items():
            check_unchanged(party if nodes.deployed else "the new data", own, earlier, names)


def _for_these_nodes(federation: Federation) -> Settings:
    """With the secure sum settled, and the default `task.min_count` raised to the sites' floors."""
    settings, hellos = federation.plan.settings, federation.nodes.hellos.values()
    exact = federation.protection.exact
    if settings.secure_sum is None:
        masked = federation.nodes.deployed or (not exact and len(hellos) > 1)
        settings = validate(settings.model_dump() | {"secure_sum": masked})
        learner_class(settings).check(settings)
    floor = max((hello.min_count for hello in hellos), default=1)
    chosen = "task.min_count" in map(key_of, settings.overrides)
    if settings.task.min_count < floor and exact and not chosen:
        settings = settings.but(task=settings.task.but(min_count=floor))
    return settings


def _introduction(settings: Settings) -> Request:
    """What a new run needs to hear from its sites."""
    known = settings.data.classes or settings.public_schema or settings.init
    names = not known and len(build(settings.task).own_classes) < 2
    return Request(names=names, clients=bool(protection_of(settings).greeting_release()))


def _choose_model(federation: Federation) -> None:
    """The default model depends on the number of classes."""
    settings = federation.plan.settings
    classes = settings.data.classes or held_labels(federation)
    if federation.nodes.deployed and _introduction(settings).names and NUMBER not in classes:
        listed = ", ".join(f'"{name}"' for name in classes[:10])
        log.info(
            "The sites have %s common classes: %s%s. To keep rarer ones, declare data.classes.",
            len(classes),
            listed,
            ", ..." if len(classes) > 10 else "",
        )
    suited = for_classes(settings, len(classes))
    if suited != settings:
        federation.announce(federation.plan.but(settings=suited))
        if federation.nodes.deployed:  # the manifest has changed
            federation.nodes.introduce(_introduction(settings))


def _trainers(federation: Federation, resumed: Agreement | None) -> dict[str, int]:
    nodes = federation.nodes
    protection = federation.protection
    trainers = {name: hello.trainers for name, hello in nodes.hellos.items()}
    are_same_nodes = resumed and (nodes.deployed or trainers.keys() == resumed.trainers.keys())
    if resumed and are_same_nodes and not protection.exact:
        # They are noised only once, and were counted before any found dates moved rows.
        return {name: resumed.trainers[name] for name in trainers}
    # A simulation may move to another number of nodes, unless cohorts are drawn per node.
    per_node = nodes.deployed or (protection.hides_parties and not protection.within_clients)
    if resumed and per_node and trainers != resumed.trainers:
        raise _other_nodes(resumed)
    training = [name for name, count in trainers.items() if count]
    if not training:
        raise UserError("No client has a training row; the data is too small.")
    if protection.masked and len(training) < 2:
        raise UserError("A secure sum needs at least two nodes with training rows.")
    return trainers


def _check_same_sites(names: list[str], resumed: Agreement, protection: Protection) -> None:
    """Under DP some may stay away."""
    before = resumed.trainers.keys()
    if not before >= set(names) or (
        len(names) < len(before) and not protection.survives_departures
    ):
        raise _other_nodes(resumed)


def _other_nodes(resumed: Agreement) -> UserError:
    return UserError(f"The run to resume had other nodes: {', '.join(resumed.trainers)}.")


def _check_deployment(settings: Settings) -> None:
    for key in map(key_of, settings.overrides):
        if key in ("data.accept", "data.rename", "data.relabel", "data.lacks"):
            log.warning("%s does nothing here; it goes into the config of the site concerned.", key)
    if settings.stragglers or settings.dropouts or settings.attack.share:
        raise UserError("stragglers, dropouts and attack.share are for simulations only.")
    if settings.dp.name == "client" and not settings.secure_sum:
        raise UserError("In a deployment dp=client needs the secure sum.")


def check(grid: Grid, settings: Settings, sites: Mapping[int, str]) -> None:
    """Log each site's answer, and fail unless all agree and their files fit together."""
    learner_class(settings).check(settings)
    federation = Federation(grid, Plan(settings=settings, run="check"), sites)
    objections = federation.nodes.objections()
    if not any(objections.values()):
        settle(federation, dry=True)
    for name, objection in objections.items():
        if objection:
            log_event(objection, logging.WARNING)
        else:
            log_event(f"{name} is ready.")
    unready = [name for name, objection in objections.items() if objection]
    if unready:
        raise UserError(f"This run cannot start with {', '.join(unready)}.")
