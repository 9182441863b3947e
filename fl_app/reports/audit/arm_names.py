"""What the parts of an audit's report share.

An arm is one protection's entry in result.json. The arms come in this order: no protection, the
secure sum, and then DP from the largest epsilon to the smallest.
"""

from typing import Any

from fl_app.reports.page import GREY, Chart, chart
from fl_app.studies.wording import number

Arm = dict[str, Any]


def percent(share: float | None) -> str:
    """With one decimal."""
    return number(share, ".1%")


def chart_by_protection(
    title: str,
    caption: str,
    arms: list[Arm],
    lines: dict[str, list[float]],
    chance: float | None = None,
) -> Chart:
    """Each line has a value for each arm. The smallest epsilon is on the left."""
    private = arms[2:]
    ticks = [f"ε = {arm['epsilon']:g}" for arm in reversed(private)]
    ticks += ["secure\nsum", "no\nprotection"]
    with chart(title, caption) as drawn:
        for order, (name, values) in enumerate(lines.items()):
            aside = 0.08 * (order - (len(lines) - 1) / 2)  # equal values must not hide each other
            x = [place + aside for place in range(len(arms))]
            y = values[::-1]
            (line,) = drawn.axes.plot(x[:-2], y[:-2], "o-", label=name)
            drawn.axes.plot(x[-2:], y[-2:], "s", color=line.get_color())
        if chance is not None:
            drawn.axes.axhline(chance, color=GREY, linestyle=":", label="guessing")
        drawn.axes.set_xticks(range(len(arms)), ticks)
    return drawn
