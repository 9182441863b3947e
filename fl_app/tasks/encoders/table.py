"""Features for columns of numbers, dates, categories and blanks, from two rounds of counting.

The first round counts each column in coarse buckets: signed powers of two, or a hash's leading
bits. The second cuts the occupied buckets into fine bins. Counts need no known bounds and can
take noise, which moments cannot.
"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from fl_app.config.settings import Count
from fl_app.data.columns import column_key
from fl_app.tasks.encoders.cells import CELL, Kind, codes, values_of
from fl_app.tasks.examples import Features, Inputs
from fl_app.tasks.task import Rows, Schema, Task

_FINE_BITS = 23
_BUCKETS = len(Kind) << (32 - _FINE_BITS)
_MAX_BINS_IN_ALL = 2**22
_MIN_LEVELS, _LEVELS_IN_ALL = 256, 2**15  # the columns share the latter
# The share of the rows that earns a value its own indicator, by kind. Ids stay below it, and
# codes such as 999 for "never" rise above it.
_LEVEL_SHARE = np.array([0.0005, 0.02, np.inf, 0.0005])
_DATE_PERIODS = np.array([1, 7, 365.2425])  # in days


@dataclass(frozen=True)
class Column:
    """How one column becomes features."""

    number: tuple[float, float] | None  # centre and scale
    date: tuple[float, float] | None
    shift: Annotated[int, Field(ge=0, le=_FINE_BITS)]
    levels: tuple[int, ...]  # ascending `codes(cells) >> shift` that have an indicator

    @property
    def numbers(self) -> int:
        return bool(self.number) + bool(self.date) * (1 + 2 * len(_DATE_PERIODS))

    def level(self, cells: np.ndarray) -> np.ndarray:
        return places(self.levels, codes(cells) >> np.uint64(self.shift))


@dataclass(frozen=True)
class TableTask(Task):
    """The counting and encoding of `Schema.columns`, which the table and journey tasks share."""

    bins: Count
    scale: bool = True

    @property
    def steps(self) -> int:
        return 2

    def sizes(self, schema: Schema, step: int) -> list[int]:
        if step == 0:
            return [_BUCKETS] * len(schema.columns)
        return [len(c["buckets"]) << c["bits"] for c in schema.encoder.get("coarse", ())]

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[np.ndarray]:
        for number, name in enumerate(schema.columns):
            code = codes(rows[column_key(name)]).view(np.int64)
            if step == 0:
                yield code >> _FINE_BITS
                continue
            coarse = schema.encoder["coarse"][number]
            bucket, bits = places(coarse["buckets"], code >> _FINE_BITS), coarse["bits"]
            within = (code >> (_FINE_BITS - bits)) & ((1 << bits) - 1)
            yield np.where(bucket < 0, -1, bucket << bits | within)

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        if step == 0:
            bins = min(self.bins, _MAX_BINS_IN_ALL // max(1, len(counts)))
            return {"coarse": [_coarse(histogram, bins) for histogram in counts]}
        pairs = zip(schema.encoder["coarse"], counts, strict=True)
        most = max(_MIN_LEVELS, _LEVELS_IN_ALL // max(1, len(counts)))
        return {"columns": [asdict(self._column(*pair, min_count, most)) for pair in pairs]}

    def features(self, schema: Schema) -> int:
        return sum(column.numbers + len(column.levels) for _, column in _columns(schema))

    def encode(self, rows: Rows, schema: Schema) -> Inputs:
        return self._features(rows, schema)

    def unseen(self, rows: Rows, schema: Schema) -> tuple[int, int]:
        unseen = total = 0
        for key, column in _columns(schema):
            cells = rows[key]
            kinds = [Kind.TEXT] if column.number else [Kind.TEXT, Kind.NUMBER]
            cells = cells[np.isin(cells["kind"], kinds)]
            unseen += int((column.level(cells) < 0).sum())
            total += len(cells)
        return unseen, total

    def recognised(self, rows: Rows, schema: Schema) -> dict[str, int]:
        found = {}
        for name, (key, column) in zip(schema.columns, _columns(schema), strict=True):
            cells, scaled = rows[key], np.zeros(len(Kind), bool)
            scaled[[Kind.NUMBER, Kind.DATE]] = bool(column.number), bool(column.date)
            if column.numbers or column.levels:
                others = cells[~scaled[cells["kind"]]]
                found[name] = len(cells) - int((column.level(others) < 0).sum())
        return found

    def _features(self, rows: Rows, schema: Schema) -> Features:
        columns = _columns(schema)
        indicators = sum(len(column.levels) for _, column in columns)
        numbers = np.empty((len(rows), sum(column.numbers for _, column in columns)), np.float32)
        hot = np.empty((len(rows), sum(bool(column.levels) for _, column in columns)), np.int32)
        number_slots, hot_slots, first = iter(numbers.T), iter(hot.T), 0
        for key, column in columns:
            cells = rows[key]
            for feature in self._numbers(column, cells):
                next(number_slots)[:] = feature
            if column.levels:
                level = column.level(cells)
                if column.numbers:  # among numbers an unknown word, such as "n/a", is a blank
                    strange = (level < 0) & (cells["kind"] == Kind.TEXT)
                    level[strange] = column.level(np.zeros(1, CELL))
                next(hot_slots)[:] = np.where(level < 0, indicators, first + level)
                first += len(column.levels)
        return Features(numbers, hot, indicators)

    def _numbers(self, column: Column, cells: np.ndarray) -> Iterator[np.ndarray]:
        kind, value = cells["kind"], cells["value"]
        if column.number:
            scaled = _squash(value, *column.number) if self.scale else value
            yield scaled * (kind == Kind.NUMBER)
        if column.date:
            dated = kind == Kind.DATE
            yield _squash(value, *column.date) * dated
            for period in _DATE_PERIODS:
                angle = (value % period * (2 * np.pi / period)).astype(np.float32)
                yield np.sin(angle) * dated
                yield np.cos(angle) * dated

    def _column(
        self, coarse: dict[str, Any], fine: np.ndarray, min_count: float, most: int
    ) -> Column:
        if not coarse["buckets"]:  # noise hid the column, but numbers can do without a scale
            return Column((0.0, 1.0), None, 0, ())
        bins, mass, shift = fine_bins(coarse, fine)
        kinds = bins >> (32 - shift)
        number, date = (
            _centre_and_scale(bins[kinds == kind] << shift, mass[kinds == kind], shift)
            for kind in (Kind.NUMBER, Kind.DATE)
        )
        common = (fine > 0) & (fine >= np.maximum(min_count, _LEVEL_SHARE[kinds] * mass.sum()))
        if not self.scale:
            common &= kinds != Kind.NUMBER
        levels = bins[common][np.argsort(-fine[common], kind="stable")[:most]]
        return Column(number, date, shift, tuple(np.sort(levels).tolist()))


def fine_bins(coarse: dict[str, Any], fine: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """A column's fine bins as ascending `codes(cells) >> shift`, the rows in each, and `shift`."""
    bits = coarse["bits"]
    fine = fine.reshape(-1, 1 << bits)
    bins = (np.array(coarse["buckets"], np.int64)[:, None] << bits) + np.arange(1 << bits)
    # Noise can empty a bucket's bins; its coarse count is then spread evenly.
    shape = fine + (fine.sum(axis=1, keepdims=True) == 0)
    mass = shape * (np.array(coarse["counts"]) / shape.sum(axis=1))[:, None]
    return bins.ravel(), mass.ravel(), _FINE_BITS - bits


def places(known: Any, values: np.ndarray) -> np.ndarray:
    """Where each value stands in the ascending sequence `known`, or -1."""
    known = np.asarray(known, values.dtype)
    if not len(known):
        return np.full(values.shape, -1)
    place = np.searchsorted(known, values).clip(max=len(known) - 1)
    return np.where(known[place] == values, place, -1)


def _columns(schema: Schema) -> list[tuple[str, Column]]:
    described = zip(schema.columns, schema.encoder.get("columns", ()), strict=True)
    return [(column_key(name), Column(**column)) for name, column in described]


def _coarse(histogram: np.ndarray, bins: int) -> dict[str, Any]:
    buckets = np.flatnonzero(histogram)
    bits = min(_FINE_BITS, max(1, bins // max(1, len(buckets))).bit_length() - 1)
    return {"buckets": buckets.tolist(), "counts": histogram[buckets].tolist(), "bits": bits}


def _centre_and_scale(
    first_codes: np.ndarray, mass: np.ndarray, shift: int
) -> tuple[float, float] | None:
    if not mass.any():
        return None
    first_codes, mass = first_codes[mass > 0], mass[mass > 0]
    edges = values_of(np.stack([first_codes, first_codes + (1 << shift) - 1], axis=1).ravel())
    reached = np.cumsum(mass)
    shares = np.stack([reached - mass, reached], axis=1).ravel() / reached[-1]
    percentiles = np.interp((np.arange(100) + 0.5) / 100, shares, edges)
    # The middle's spread suits long tails; the deviation steps in when most values are equal.
    scale = max((percentiles[83] - percentiles[16]) / 2, percentiles.std() / 2)
    return float(percentiles[49:51].mean()), float(scale) if scale > 1e-30 else 1.0


def _squash(values: np.ndarray, centre: float, scale: float) -> np.ndarray:
    """Linear near the centre and logarithmic in the tails."""
    return np.arcsinh(((values - centre) / scale).clip(-200, 200).astype(np.float32))
