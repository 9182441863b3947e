"""Hydra's sweep grammar: `name=a,b`, `range()`, `glob()` and `interval()`."""

import itertools
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import OverrideParseException

from fl_app.config.loading import config_loader
from fl_app.errors import UserError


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
