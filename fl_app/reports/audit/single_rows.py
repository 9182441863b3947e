"""What the server reads of single rows in the totals, against which the secure sum is no help."""

from typing import NamedTuple

from fl_app.reports.audit.arm_names import Arm, percent
from fl_app.reports.page import Section, Table


class _Attack(NamedTuple):
    key: str  # in an arm
    title: str
    measure: str
    baseline: str
    finding: str
    method: str


_ATTACKS = (
    _Attack(
        key="differencing",
        title="The difference of two runs",
        measure="an added row's content found",
        baseline="found by guessing common content",
        finding="Even under the secure sum, two runs that differ by one row show the server "
        "{found} of what that row holds; guessing finds {guessing}.",
        method="The server subtracts the totals of two runs, of which only one has a certain row, "
        "and names the cells that differ most. A cell is a text's word or n-gram, or a column's "
        "category or range of values. The server is told how many cells the row fills. It reads "
        "the first counts, or the first gradient where nothing is counted.",
    ),
    _Attack(
        key="labels",
        title="Labels read from the trees",
        measure="labels read from the trees' sums",
        baseline="told by the final model alone",
        finding="Even under the secure sum, the trees' sums show the server the label of {found} "
        "of the rows whose other columns it knows; the model alone tells {guessing}.",
        method="Deep in a tree a bin may hold one row alone, and the sum of its gradients then "
        "gives the row's label away. The server knows the other columns of some training rows, "
        "as many from each class, and looks up their bins in every round.",
    ),
)


def verdict(arms: list[Arm]) -> list[str]:
    """Each attack's success against the secure sum."""
    masked = arms[1]
    return [
        attack.finding.format(
            found=_share(masked, attack, "found"), guessing=_share(masked, attack, "guessing")
        )
        for attack in _played([masked])
    ]


def overview(arms: list[Arm]) -> dict[str, list[str]]:
    """Each attack and its baseline, on each arm."""
    rows = {}
    for attack in _played(arms):
        rows[attack.measure] = [_share(arm, attack, "found") for arm in arms]
        rows[attack.baseline] = [_share(arm, attack, "guessing") for arm in arms]
    return rows


def sections(arms: list[Arm]) -> list[Section]:
    """A method and a table for each attack."""
    return [
        Section(attack.title, [attack.method, _table(arms, attack)]) for attack in _played(arms)
    ]


def _table(arms: list[Arm], attack: _Attack) -> Table:
    rows = [
        [
            arm["protection"],
            f"{arm[attack.key]['rows']:,}",
            _share(arm, attack, "found"),
            _share(arm, attack, "guessing"),
        ]
        for arm in arms
        if arm.get(attack.key)
    ]
    return Table(["protection", "rows attacked", attack.measure, attack.baseline], rows)


def _played(arms: list[Arm]) -> list[_Attack]:
    return [attack for attack in _ATTACKS if any(arm.get(attack.key) for arm in arms)]


def _share(arm: Arm, attack: _Attack, name: str) -> str:
    result = arm.get(attack.key) or {}
    return percent(result.get(name))
