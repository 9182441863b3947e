"""The start of a run: who takes part, and whether the run can work with them."""

from fl_app.config.settings import Settings
from fl_app.config.validation import validate
from fl_app.errors import UserError
from fl_app.learners.learner import learner_class
from fl_app.protocol.census import Census, CountRows
from fl_app.server.federation import Federation
from fl_app.tasks.dataset import check_columns
from fl_app.tasks.task import build


def handshake(federation: Federation, before: dict[str, int] | None = None) -> Census:
    """Settle who takes part, and count their rows."""
    settle(federation, before)
    (answer,) = federation.ask([CountRows()])
    return Census(*answer["census"].tolist())


def settle(federation: Federation, before: dict[str, int] | None = None) -> None:
    """Find the nodes, and settle whether sums are masked. This asks for no sum.

    A resumed run's nodes are checked against the trainers that it had `before`, ahead of any sum:
    a total over other nodes would reveal the difference.
    """
    nodes = federation.nodes
    nodes.gather()
    settings = federation.plan.settings
    trainers = {name: hello.trainers for name, hello in nodes.hellos.items()}
    if settings.secure_sum is None:
        settings = validate(settings.model_dump() | {"secure_sum": nodes.deployed})
        learner_class(settings).check(settings)

    # A simulation may move to another number of nodes, unless masks or noise are dealt per node.
    per_node = nodes.deployed or settings.secure_sum or settings.dp.on
    if before and per_node and trainers != before:
        raise UserError(f"The run to resume had other nodes: {', '.join(before)}.")
    training = [name for name, count in trainers.items() if count]
    if not training:
        raise UserError("No client has a training row; the data is too small.")
    if settings.secure_sum and len(training) < 2:
        raise UserError("A secure sum needs at least two nodes with training rows.")
    if nodes.deployed:
        _check_deployment(settings)
    check_columns({name: hello.columns for name, hello in nodes.hellos.items()})

    federation.announce(federation.plan.but(settings=settings, trainers=trainers))


def _check_deployment(settings: Settings) -> None:
    if settings.stragglers or settings.dropouts or settings.attack.share:
        raise UserError("stragglers, dropouts and attack.share are for simulations only.")
    if settings.dp.name == "client" and not settings.secure_sum:
        raise UserError("In a deployment dp=client needs the secure sum.")
    names_classes = settings.data.classes or len(build(settings.task).own_classes) >= 2
    if settings.dp.on and not names_classes:
        raise UserError("Under dp the sites keep their labels secret; declare data.classes=a,b.")
