"""How many of a site's words the attacks recovered."""

from typing import Any

from fl_app.reports.audit.arm_names import Arm, chart_by_protection, percent
from fl_app.reports.page import Chart, Section, Table

Attack = dict[str, Any]
_OBSERVERS = (
    "The server sees the site's hashed word counts, and which words' weights its updates change; "
    "under the secure sum it sees only the totals. Another site takes its own words out of the "
    "vocabulary, or its own update out of each round's change of a network. That leaves the words "
    "of all the others, which with two sites are one site's. A server optimiser such as fedadam "
    "weakens this attack without making the run safer. A holder of the model has its vocabulary, "
    "or else its weights. Every attacker has a dictionary that covers the data, and texts from "
    "outside training that show which words are common."
)


def verdict(arms: list[Arm]) -> list[str]:
    """What the server recovers without DP."""
    plain, masked, *_ = arms
    if not plain["words"]:
        return []
    return [
        f"With no protection, the server recovers {_recovered(plain)}.",
        "Under the secure sum it still learns which words the federation uses, but not who uses "
        f"them. Its best attack then finds {_recovered(masked)}.",
    ]


def overview(arms: list[Arm]) -> dict[str, list[str]]:
    """The server's strongest attack on each arm."""
    if not arms[0]["words"]:
        return {}
    best = [_strongest(arm, "server") for arm in arms]
    return {
        "a site's words found by the server": [percent(_recall(attack)) for attack in best],
        "found by guessing as many": [percent(_recall(attack["guessing"])) for attack in best],
        "the server's precision": [percent(attack["precision"]) for attack in best],
    }


def charts(arms: list[Arm]) -> list[Chart]:
    """Each observer's gain over guessing."""
    observers = dict.fromkeys(attack["observer"] for attack in arms[0]["words"])
    if not observers:
        return []
    lines = {name: [100 * _gain(_strongest(arm, name)) for arm in arms] for name in observers}
    caption = "Percent of a site's words recovered, less those found by guessing as many."
    return [chart_by_protection("Words recovered beyond guessing", caption, arms, lines, chance=0)]


def sections(arms: list[Arm]) -> list[Section]:
    """Every attack on every arm."""
    if not arms[0]["words"]:
        return []
    method = f"Each of the {arms[0]['sites']} sites is attacked in turn."
    if arms[0]["words_per_text"]:
        length = arms[0]["words_per_text"]
        method += f" Every protection is scored on the first {length} words of each text."
    header = ["protection", "observer", "evidence", "words named", "precision"]
    header += ["recall in vocabulary", "recall of all words"]
    rows = [[arm["protection"], *_cells(attack)] for arm in arms for attack in arm["words"]]
    caption = "In brackets: guessing as many of the commonest words, without seeing anything."
    blocks = f"{method} {_OBSERVERS}", Table(header, rows, caption)
    return [Section("Recovery of a site's words", blocks)]


def _cells(attack: Attack) -> list[str]:
    shares = [
        f"{percent(attack[key])} ({percent(attack['guessing'][key])})"
        for key in ("precision", "recall", "recall_of_all_words")
    ]
    return [attack["observer"], attack["evidence"], f"{attack['named']:,.0f}", *shares]


def _recovered(arm: Arm) -> str:
    best = _strongest(arm, "server")
    return (
        f"{percent(_recall(best))} of a site's words at a precision of "
        f"{percent(best['precision'])}; guessing as many common words finds "
        f"{percent(_recall(best['guessing']))}"
    )


def _strongest(arm: Arm, observer: str) -> Attack:
    """By F1. Every observer also holds the model."""
    views = observer, "model holder"
    return max((attack for attack in arm["words"] if attack["observer"] in views), key=_f1)


def _recall(attack: Attack) -> float:
    return attack["recall_of_all_words"] or 0.0


def _f1(attack: Attack) -> float:
    if not attack["precision"]:
        return 0.0
    return 2 / (1 / attack["precision"] + 1 / _recall(attack))


def _gain(attack: Attack) -> float:
    return _recall(attack) - _recall(attack["guessing"])
