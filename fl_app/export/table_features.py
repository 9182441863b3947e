"""The graph of `encoders.layout`: scaled numbers, then an indicator for each common value."""

from typing import NamedTuple

import numpy as np

from fl_app.data.cells import Kind
from fl_app.export.categories import BLANK, TEXT, level_numbers
from fl_app.export.graph import Value, concatenate
from fl_app.export.table_inputs import Cells, lowest_values
from fl_app.tasks.encoders.column import DATE_PERIODS, columns_of
from fl_app.tasks.encoders.encoder import Schema


class Parts(NamedTuple):
    """Both are (N, width) float32, of a width that may be 0."""

    numbers: Value
    indicators: Value


def table_features(cells: Cells, schema: Schema, scale: bool) -> Parts:
    """A network's or a linear model's input."""
    return Parts(_numbers(cells, schema, scale), _indicators(cells, schema))


def _numbers(cells: Cells, schema: Schema, scale: bool) -> Value:
    columns = columns_of(schema)
    numeric = [key for key, column in columns.items() if column.number]
    dated = [key for key, column in columns.items() if column.date]
    blocks, owners = [], []
    if numeric:
        values = cells.values([(key, Kind.NUMBER) for key in numeric], schema)
        scales = [columns[key].number for key in numeric]
        blocks.append(_squashed(values, np.array(scales)) if scale else values.astype(np.float32))
        owners += numeric
    if dated:
        days = cells.values([(key, Kind.DATE) for key in dated], schema)
        blocks.append(_squashed(days, np.array([columns[key].date for key in dated])))
        for period in DATE_PERIODS:
            angle = (days % period * (2 * np.pi / period)).astype(np.float32)
            blocks += [angle.apply("Sin"), angle.apply("Cos")]
        owners += dated * (1 + 2 * len(DATE_PERIODS))
    if not blocks:
        return _no_features(cells)
    places = {key: place for place, key in enumerate(columns)}
    by_column = np.argsort([places[key] for key in owners], kind="stable")
    numbers = concatenate(blocks).take(by_column)
    return numbers.is_nan().where(0, numbers)


def _squashed(values: Value, scales: np.ndarray) -> Value:
    """By (columns, 2) centres and scales. A NaN stays one."""
    standard = (values - scales[:, 0]) / scales[:, 1]
    limited = (standard > 200).where(200, (standard < -200).where(-200, standard))
    return limited.astype(np.float32).apply("Asinh")


def _indicators(cells: Cells, schema: Schema) -> Value:
    """Each level is a range of one source: a column's numbers, its dates or its codes."""
    columns = {key: column for key, column in columns_of(schema).items() if column.levels}
    if not columns:
        return _no_features(cells)
    kinds = [(key, kind) for key in columns for kind in (Kind.NUMBER, Kind.DATE)]
    codes = _known_codes(cells, list(columns), schema)
    sources = [cells.values(kinds, schema), codes.astype(np.float64)]
    names = [*kinds, *((key, Kind.TEXT) for key in columns)]
    place_of = {name: place for place, name in enumerate(names)}

    chosen, bounds = [], []
    for key, column in columns.items():
        starts = np.array(column.levels, np.int64) << column.shift
        ranges = np.stack([starts, starts + (1 << column.shift)])
        is_ordered = np.isin(starts >> 32, [Kind.NUMBER, Kind.DATE])
        chosen += [place_of[key, kind] for kind in np.where(is_ordered, starts >> 32, Kind.TEXT)]
        bounds.append(np.where(is_ordered, lowest_values(ranges.ravel()).reshape(2, -1), ranges))
    lowest, beyond = np.hstack(bounds)
    values = concatenate(sources).take(chosen)
    return ((values >= lowest) & (values < beyond)).astype(np.float32)


def _known_codes(cells: Cells, keys: list[str], schema: Schema) -> Value:
    """(N, len(keys)) codes. Among numbers, an unknown word counts as a blank."""
    columns = [columns_of(schema)[key] for key in keys]
    codes = cells.codes_of(keys, schema)
    if not any(columns_of(schema)[key].numbers for key in keys if key in cells.code_places):
        return codes
    levels, shifts = [one.levels for one in columns], [one.shift for one in columns]
    is_unknown = level_numbers(codes, levels, shifts).equals(0)
    is_stray = is_unknown & (codes >= TEXT) & [column.numbers > 0 for column in columns]
    return is_stray.where(BLANK, codes)


def _no_features(cells: Cells) -> Value:
    return cells.numbers[:0].astype(np.float32)
