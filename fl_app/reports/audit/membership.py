"""How well the attacks told training rows from test rows. An arm lists its best attack first."""

import math

from fl_app.reports.audit.arm_names import Arm, chart_by_protection, percent
from fl_app.reports.page import Chart, Section, Table
from fl_app.studies.wording import number

_TRUE_POSITIVE_RATE = "tpr_at_1_percent_fpr"
_BEYOND_CHANCE = 2.5  # deviations, since the best of three attacks is judged


def verdict(arms: list[Arm]) -> list[str]:
    """Whether the unprotected model gives membership away."""
    best = arms[0]["membership"][0]
    unit = arms[0]["unit"]
    auc = f"(AUC {best['auc']:.3f}; chance is 0.5)"
    if best["auc"] - 0.5 > _BEYOND_CHANCE * best["chance_deviation"]:
        finding = (
            f"Without DP, the model tells a holder something of which {unit}s it was trained on"
        )
    else:
        finding = (
            f"These attacks could not tell which {unit}s the model was trained on, even without DP"
        )
    return [f"{finding} {auc}."]


def overview(arms: list[Arm]) -> dict[str, list[str]]:
    """The strongest attack on each arm."""
    most_found = [max(attack[_TRUE_POSITIVE_RATE] for attack in arm["membership"]) for arm in arms]
    return {
        "membership AUC": [number(arm["membership"][0]["auc"]) for arm in arms],
        "members found at 1% false positives": [percent(share) for share in most_found],
    }


def charts(arms: list[Arm]) -> list[Chart]:
    """Each attack's AUC, and its true-positive rate."""
    found_title = "Percent of members found at 1% false positives"
    return [
        _chart("Membership inference: AUC", arms, "auc", scale=1, chance=0.5),
        _chart(found_title, arms, _TRUE_POSITIVE_RATE, scale=100, chance=1),
    ]


def sections(arms: list[Arm]) -> list[Section]:
    """Every attack on every arm, beside the most that DP allows."""
    best = arms[0]["membership"][0]
    unit = arms[0]["unit"]
    method = (
        f"A holder of the final model has to tell {best['members']:,} training {unit}s from "
        f"{best['non_members']:,} test {unit}s. The loss attack bets on those that the model "
        "predicts best. The other two compare it with reference models that the attacker "
        "trains on random halves of the data. The secure sum is no defence here: it changes the "
        "model only by rounding and, when clients are sampled, by drawing other cohorts."
    )
    header = ["protection", "attack", "AUC", "found at 1% false positives", "most that DP allows"]
    rows = [
        [
            arm["protection"],
            attack["attack"],
            number(attack["auc"]),
            percent(attack[_TRUE_POSITIVE_RATE]),
            percent(dp_limit(arm)),
        ]
        for arm in arms
        for attack in arm["membership"]
    ]
    caption = (
        f"Blind guessing has an AUC of 0.5 ± {2 * best['chance_deviation']:.3f} (two deviations) "
        f"and finds 1%. DP's limit is for a {unit} that occurs once."
    )
    return [Section("Membership in the training data", [method, Table(header, rows, caption)])]


def dp_limit(arm: Arm) -> float | None:
    """The true-positive rate that no attack can pass at 1% false positives."""
    privacy = arm["run"]["privacy"]
    if not privacy:
        return None
    odds = math.exp(min(privacy["epsilon"], 50))
    delta = privacy["delta"]
    if privacy["unit"] == "client" and not arm["cases_are_clients"]:
        # One row more replaces its client, which is a removal and an addition.
        delta *= 1 + odds
        odds **= 2
    return min(0.01 * odds + delta, 1 - (0.99 - delta) / odds, 1)


def _chart(title: str, arms: list[Arm], key: str, scale: float, chance: float) -> Chart:
    lines: dict[str, list[float]] = {}
    for arm in arms:
        for attack in sorted(arm["membership"], key=lambda attack: attack["attack"]):
            lines.setdefault(attack["attack"], []).append(scale * attack[key])
    return chart_by_protection(title, "Lower is safer.", arms, lines, chance)
