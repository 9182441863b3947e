"""The report of an audit: what each protection costs, and what still leaks."""

import math
from pathlib import Path
from typing import Any

from fl_app.reports.page import GREY, Chart, Page, Section, Table, chart, command
from fl_app.server.summary import LABELS
from fl_app.studies.wording import number

Arm = dict[str, Any]
NO_PROOF = (
    "A failed attack proves nothing: a better one may succeed. Only epsilon bounds every attack."
)


def page(folder: Path, result: dict[str, Any]) -> Page:
    arms = result["arms"]
    charts = [_quality_chart(arms), *_membership_charts(arms)]
    sections = [Section("Membership in the training data", _membership(arms))]
    if arms[0]["words"]:
        charts.insert(1, _words_chart(arms))
        sections.insert(0, Section("Recovery of a site's words", _words(arms)))
    confounded = (
        "DP also brings its own defaults, such as a smaller model, clipped SGD and, for text, "
        "fewer hash buckets. These alone can defeat a membership attack, so a fall in leakage or "
        "quality is not all due to the noise, and does not show that the noise works."
    )
    once = (
        "Each protection was trained once, and the noise of DP is new in every run. An audit "
        "trains many models on exact data, so its own figures are outside every budget."
    )
    clients = "" if _clients_differ(arms) else f", {result['clients']:,} clients"
    cost = Section("Cost and leakage", [overview(result), confounded, *charts, once])
    return Page(
        title="Privacy audit",
        subtitle=f"{result['data']}: {result['rows']:,} rows{clients}",
        verdict=[*_verdict(arms), NO_PROOF],
        sections=[cost, *sections],
        command=command("audit", result["overrides"]),
    )


def overview(result: dict[str, Any]) -> Table:
    """A row for each protection, with the strongest attack of each kind."""
    arms, rows = result["arms"], []
    for arm in arms:
        attacks, test = arm["membership"], arm["run"]["test"]
        row = {"protection": arm["protection"]}
        if _clients_differ(arms):
            row["clients"] = f"{arm['run']['clients']:,}"
        row |= {f"test {LABELS[key]}": number(test[key]) for key in _qualities(arms)}
        if arm["words"]:
            best = _strongest(arm, "server")
            row["site's words found by server"] = _percent(best["recall_of_all_words"])
            row["by guessing"] = _percent(best["guessing"]["recall_of_all_words"])
            row["server's precision"] = _percent(best["precision"])
        row["membership AUC"] = number(attacks[0]["auc"])
        row["found at 1% false"] = _percent(max(a["tpr_at_1_percent_fpr"] for a in attacks))
        rows.append(row)
    return Table(list(rows[0]), [list(row.values()) for row in rows])


def _verdict(arms: list[Arm]) -> list[str]:
    plain, masked, *private = arms
    attack, unit = plain["membership"][0], plain["unit"]
    beats_chance = attack["auc"] - 0.5 > 2.5 * attack["chance_deviation"]  # the best of three
    sentences = [
        f"Without DP, the model tells a holder something of which {unit}s it was trained on "
        f"(AUC {attack['auc']:.3f}; chance is 0.5)."
        if beats_chance
        else f"These attacks could not tell which {unit}s the model was trained on, even without "
        f"DP (AUC {attack['auc']:.3f}; chance is 0.5)."
    ]
    if plain["words"]:
        sentences[:0] = [
            f"With no protection, the server recovers {_recovered(plain)}.",
            "Under the secure sum it still learns which words the federation uses, but not who "
            f"uses them. Its best attack then finds {_recovered(masked)}.",
        ]
    key = "auc" if "auc" in _qualities(arms) else "accuracy"
    costs = (f"{number(a['run']['test'][key])} at epsilon {a['epsilon']:g}" for a in private)
    exact = number(plain["run"]["test"][key])
    return [*sentences, f"The test {LABELS[key]} is {exact} without DP, {', '.join(costs)}."]


def _recovered(arm: Arm) -> str:
    best = _strongest(arm, "server")
    return (
        f"{_percent(best['recall_of_all_words'])} of a site's words at a precision of "
        f"{_percent(best['precision'])}; guessing as many common words finds "
        f"{_percent(best['guessing']['recall_of_all_words'])}"
    )


def _words(arms: list[Arm]) -> list[str | Table]:
    header = ["protection", "observer", "evidence", "words named", "precision"]
    header += ["recall in vocabulary", "recall of all words"]
    rows = [
        [arm["protection"], found["observer"], found["evidence"], f"{found['named']:,.0f}"]
        + [
            f"{_percent(found[key])} ({_percent(found['guessing'][key])})"
            for key in ("precision", "recall", "recall_of_all_words")
        ]
        for arm in arms
        for found in arm["words"]
    ]
    method = (
        f"Each of the {arms[0]['sites']} sites is attacked in turn, and every protection is scored "
        f"on the first {arms[0]['words_per_text']} words of each text. The server sees the site's "
        "hashed word counts and which embedding rows its updates change; under the secure sum, "
        "only the totals. Another site takes its own update out of each round's change of the "
        "model, which leaves the words of all the others; with two sites those are one site's. "
        "That assumes plain averaging: a server optimiser such as fedadam weakens this attack, "
        "which does not make the run safer. A holder of the model has its vocabulary. Every "
        "attacker has a dictionary that covers the data, and texts from outside training that "
        "show which words are common."
    )
    caption = "In brackets: guessing as many of the commonest words, without seeing anything."
    return [method, Table(header, rows, caption)]


def _membership(arms: list[Arm]) -> list[str | Table]:
    rows = [
        [
            arm["protection"],
            attack["attack"],
            number(attack["auc"]),
            _percent(attack["tpr_at_1_percent_fpr"]),
            _percent(_bound(arm)),
        ]
        for arm in arms
        for attack in arm["membership"]
    ]
    first, unit = arms[0]["membership"][0], arms[0]["unit"]
    method = (
        f"A holder of the final model has to tell {first['members']:,} training {unit}s from "
        f"{first['non_members']:,} test {unit}s. The loss attack bets on those that the model "
        "predicts best. The other two compare it with reference models that the attacker "
        "trains on random halves of the data. The secure sum is no defence here: it changes the "
        "model only by rounding and, when clients are sampled, by drawing other cohorts."
    )
    caption = (
        f"Blind guessing has an AUC of 0.5 ± {2 * first['chance_deviation']:.3f} (two deviations) "
        f"and finds 1%. DP's limit is for a {unit} that occurs once."
    )
    header = ["protection", "attack", "AUC", "found at 1% false positives", "most that DP allows"]
    return [method, Table(header, rows, caption)]


def _quality_chart(arms: list[Arm]) -> Chart:
    lines = {LABELS[key]: [arm["run"]["test"][key] for arm in arms] for key in _qualities(arms)}
    return _against_epsilon("Test quality", "Higher is better.", arms, lines)


def _words_chart(arms: list[Arm]) -> Chart:
    observers = dict.fromkeys(found["observer"] for found in arms[0]["words"])
    lines = {name: [100 * _gain(_strongest(arm, name)) for arm in arms] for name in observers}
    caption = "Percent of a site's words recovered, less those found by guessing as many."
    return _against_epsilon("Words recovered beyond guessing", caption, arms, lines, chance=0)


def _membership_charts(arms: list[Arm]) -> list[Chart]:
    charts = []
    for title, key, scale, chance in (
        ("Membership inference: AUC", "auc", 1, 0.5),
        ("Percent of members found at 1% false positives", "tpr_at_1_percent_fpr", 100, 1),
    ):
        by_attack = [{a["attack"]: scale * a[key] for a in arm["membership"]} for arm in arms]
        lines = {name: [a[name] for a in by_attack] for name in sorted(by_attack[0])}
        charts.append(_against_epsilon(title, "Lower is safer.", arms, lines, chance))
    return charts


def _against_epsilon(
    title: str,
    caption: str,
    arms: list[Arm],
    lines: dict[str, list[float]],
    chance: float | None = None,
) -> Chart:
    """From the smallest epsilon on the left to no protection on the right."""
    private = len(arms) - 2
    with chart(title, caption) as drawn:
        for order, (name, values) in enumerate(lines.items()):
            aside = 0.08 * (order - (len(lines) - 1) / 2)  # equal values must not hide each other
            places, values = [place + aside for place in range(len(arms))], values[::-1]
            (line,) = drawn.axes.plot(places[:private], values[:private], "o-", label=name)
            drawn.axes.plot(places[private:], values[private:], "s", color=line.get_color())
        if chance is not None:
            drawn.axes.axhline(chance, color=GREY, linestyle=":", label="guessing")
        ticks = [f"ε = {arm['epsilon']:g}" for arm in arms[:1:-1]]
        drawn.axes.set_xticks(range(len(arms)), [*ticks, "secure\nsum", "no\nprotection"])
    return drawn


def _qualities(arms: list[Arm]) -> list[str]:
    keys = "accuracy", "auc", "macro_f1"
    return [key for key in keys if all(arm["run"]["test"].get(key) is not None for arm in arms)]


def _clients_differ(arms: list[Arm]) -> bool:
    return len({arm["run"]["clients"] for arm in arms}) > 1


def _strongest(arm: Arm, observer: str) -> dict[str, Any]:
    """By F1. Every observer also holds the model."""
    attacks = [found for found in arm["words"] if found["observer"] in (observer, "model holder")]
    return max(attacks, key=_f1)


def _f1(found: dict[str, Any]) -> float:
    precision, recall = found["precision"], found["recall_of_all_words"]
    return 2 / (1 / precision + 1 / recall) if precision else 0.0


def _gain(found: dict[str, Any]) -> float:
    return (found["recall_of_all_words"] or 0) - (found["guessing"]["recall_of_all_words"] or 0)


def _bound(arm: Arm) -> float | None:
    """The true-positive rate that no attack can pass at 1% false positives."""
    if not (privacy := arm["run"]["privacy"]):
        return None
    odds, delta = math.exp(min(privacy["epsilon"], 50)), privacy["delta"]
    if privacy["unit"] == "client" and not arm["cases_are_clients"]:
        # One row more replaces its client, which is a removal and an addition.
        odds, delta = odds**2, (1 + odds) * delta
    return min(0.01 * odds + delta, 1 - (0.99 - delta) / odds, 1)


def _percent(value: float | None) -> str:
    return number(value, ".1%")
