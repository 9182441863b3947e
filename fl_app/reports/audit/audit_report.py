"""The page of an audit, and its table of all protections."""

from pathlib import Path
from typing import Any

from fl_app.reports.audit import membership, single_rows, words_found
from fl_app.reports.audit.arm_names import Arm, chart_by_protection
from fl_app.reports.page import Chart, Page, Section, Table, command
from fl_app.studies.wording import number
from fl_app.targets.metrics import LABELS

NO_PROOF = (
    "A failed attack proves nothing: a better one may succeed. Only epsilon bounds every attack."
)
_DP_TRAINING_CAVEAT = (
    "DP also brings its own way of training, with clipped gradients and a simpler model. That "
    "alone can defeat an attack, so a fall in leakage or quality is not all due to the noise, and "
    "does not show that the noise works."
)
_SINGLE_RUN_CAVEAT = (
    "Each protection was trained once, and the noise of DP is new in every run. An audit trains "
    "many models on exact data, so its own results are outside every budget."
)
# Each has `verdict`, `overview` and `sections`, which are empty where its attack did not apply.
_ATTACKS = (words_found, single_rows, membership)


def page(folder: Path, result: dict[str, Any]) -> Page:
    """The whole report."""
    arms = result["arms"]
    subtitle = f"{result['data']}: {result['rows']:,} rows"
    if not _clients_differ(arms):
        subtitle += f", {result['clients']:,} clients"
    charts = [_quality_chart(arms), *words_found.charts(arms), *membership.charts(arms)]
    cost = Section(
        "Cost and leakage", [overview(result), _DP_TRAINING_CAVEAT, *charts, _SINGLE_RUN_CAVEAT]
    )
    findings = [sentence for attack in _ATTACKS for sentence in attack.verdict(arms)]
    details = [section for attack in _ATTACKS for section in attack.sections(arms)]
    return Page(
        title="Privacy audit",
        subtitle=subtitle,
        verdict=[*findings, _cost(arms), NO_PROOF],
        sections=[cost, *details],
        command=command("audit", result["overrides"]),
    )


def overview(result: dict[str, Any]) -> Table:
    """A column for each protection, with the strongest attack of each kind."""
    arms = result["arms"]
    rows = {}
    if _clients_differ(arms):
        rows["clients"] = [f"{arm['run']['clients']:,}" for arm in arms]
    for metric in _metrics(arms):
        rows[f"test {LABELS[metric]}"] = [number(arm["run"]["test"][metric]) for arm in arms]
    for attack in _ATTACKS:
        rows |= attack.overview(arms)
    header = ["", *(arm["protection"] for arm in arms)]
    return Table(header, [[name, *cells] for name, cells in rows.items()])


def _cost(arms: list[Arm]) -> str:
    plain, _, *private = arms
    metric = "auc" if "auc" in _metrics(arms) else "accuracy"
    exact = number(plain["run"]["test"][metric])
    noised = [
        f"{number(arm['run']['test'][metric])} at epsilon {arm['epsilon']:g}" for arm in private
    ]
    return f"The test {LABELS[metric]} is {exact} without DP, {', '.join(noised)}."


def _quality_chart(arms: list[Arm]) -> Chart:
    lines = {
        LABELS[metric]: [arm["run"]["test"][metric] for arm in arms] for metric in _metrics(arms)
    }
    return chart_by_protection("Test quality", "Higher is better.", arms, lines)


def _metrics(arms: list[Arm]) -> list[str]:
    """The test metrics that every arm has."""
    tests = [arm["run"]["test"] for arm in arms]
    wanted = "accuracy", "auc", "macro_f1"
    return [metric for metric in wanted if all(test.get(metric) is not None for test in tests)]


def _clients_differ(arms: list[Arm]) -> bool:
    return len({arm["run"]["clients"] for arm in arms}) > 1
