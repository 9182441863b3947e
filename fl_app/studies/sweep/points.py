"""A sweep's points: from Hydra's sweep grammar to validated settings."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import OverrideParseException

from fl_app.config.applicability import why_unused
from fl_app.config.compose import compose
from fl_app.config.loading import config_loader
from fl_app.config.overrides import by_key, command_line, key_of
from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.studies.wording import listed

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Point:
    """One combination of a sweep's values."""

    settings: Settings
    values: dict[str, str]  # what the sweep set, without the keys that do nothing at this point

    @property
    def budget(self) -> tuple[float, float] | None:
        """Epsilon and delta."""
        dp = self.settings.dp
        return (dp.epsilon, dp.delta) if dp.epsilon else None


@dataclass(frozen=True)
class Space:
    """What the points of one sweep share."""

    literals: tuple[str, ...]  # the paths, column names and labels, which Hydra never sees
    swept: tuple[str, ...]
    config_dir: str | None
    base: Path

    def point(self, overrides: Sequence[str]) -> Point:
        """The point that these plain overrides describe."""
        settings = compose(
            [*overrides, *self.literals], self.config_dir, base=self.base, sweep=True
        )
        used = [override for override in overrides if not why_unused(key_of(override), settings)]
        command = command_line([*used, *self.literals], self.config_dir)
        return Point(settings.but(overrides=tuple(command)), by_key(used))

    def name(self, overrides: Sequence[str]) -> str:
        """The overrides that tell a point from the others."""
        return " ".join(override for override in overrides if key_of(override) in self.swept)

    def check(self, grid: Sequence[Sequence[str]]) -> list[tuple[Sequence[str], Point]]:
        """Each distinct point with its overrides, or an error that lists the faults."""
        points: dict[tuple[str, ...], tuple[Sequence[str], Point]] = {}
        problems: dict[str, list[str]] = {}
        for overrides in grid:
            try:
                point = self.point(overrides)
                _let_the_learner_check(point.settings)
                points.setdefault(point.settings.overrides, (overrides, point))
            except UserError as error:
                problems.setdefault(str(error), []).append(self.name(overrides))
        if problems:
            lines = [
                problem if len(names) == len(grid) else f"At {listed(names, most=2)}: {problem}"
                for problem, names in problems.items()
            ]
            raise UserError("\n".join(lines[:_PROBLEMS_SHOWN]))
        return list(points.values())


def _let_the_learner_check(settings: Settings) -> None:
    """Only where a strategy could clash with the run, since this imports PyTorch."""
    may_clash = settings.secure_sum or settings.dp.on or settings.stragglers
    if settings.runtime != "deployment" and (may_clash or settings.strategy.target):
        from fl_app.learners.learner import learner_class

        learner_class(settings).check(settings)


def refuse_unused(overrides: Sequence[str], points: Sequence[Point]) -> None:
    """Refuse a setting that does nothing at any point."""
    for key in map(key_of, overrides):
        if not any(key in point.values for point in points):
            choice = why_unused(key, points[0].settings)
            raise UserError(f"No point of this sweep uses {key}; leave it out, or change {choice}.")


def describe_privacy_cost(budgets: Sequence[Sequence[float]]) -> str:
    """What DP runs on the same data cost together, by basic composition."""
    sentence = "Each run with dp spends its epsilon again"
    if len(budgets) < 2:
        return f"{sentence}."
    epsilon, delta = map(sum, zip(*budgets, strict=True))
    return f"{sentence}: these {len(budgets)} cost up to epsilon {epsilon:g} at delta {delta:g}."


def parse(overrides: Sequence[str], config_dir: str | None) -> list[Override]:
    """Hydra's reading of the overrides. A glob looks for options in `config_dir` too."""
    try:
        return OverridesParser.create(config_loader(config_dir)).parse_overrides(list(overrides))
    except OverrideParseException as error:
        raise UserError(
            f'Cannot read "{error.override}"; write name=a,b,c or name=range(0,5).'
        ) from None


def first_point(axes: Sequence[Override]) -> list[str]:
    """The overrides, each with its first value."""
    return [_alternatives(axis)[0] for axis in axes]


def grid(axes: Sequence[Override]) -> list[Sequence[str]]:
    """Every combination of the values. Of a key that is given twice, the last counts."""
    if any(axis.is_interval_sweep() for axis in axes):
        raise UserError("interval() needs an optimising sweeper; list values, or use range().")
    alternatives = {axis.get_key_element(): _alternatives(axis) for axis in axes}
    return list(itertools.product(*alternatives.values()))


def _alternatives(axis: Override) -> list[str]:
    """A plain override for each value. An interval is represented by its start."""
    if not axis.is_sweep_override():
        return [str(axis.input_line)]
    key = axis.get_key_element()
    value = axis.value()
    if isinstance(value, IntervalSweep):
        return [f"{key}={value.start}"]
    alternatives = [f"{key}={text}" for text in axis.sweep_string_iterator()]
    if not alternatives:
        raise UserError(f"{axis.input_line} has no values.")
    return alternatives
