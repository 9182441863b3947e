"""What exact counts add to the trees' bins: rare categories, and large numbers that lie close."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from fl_app.data.columns import column_key
from fl_app.tasks.encoders.bins import Binner, Feature, as_json
from fl_app.tasks.encoders.close_numbers import ZOOMS, Crowded
from fl_app.tasks.encoders.column import columns_of
from fl_app.tasks.encoders.column_cells import FINE_BITS, Kind, from_origin, values_of
from fl_app.tasks.encoders.encoder import Schema
from fl_app.tasks.encoders.table import fine_bins
from fl_app.tasks.rows import Rows


@dataclass(frozen=True)
class ExactBinner(Binner):
    """Takes further steps after the task's own, which count only where numbers are crowded."""

    @property
    def steps(self) -> int:
        return self.task.steps + ZOOMS

    def sizes(self, schema: Schema, step: int) -> list[int]:
        if step < self.task.steps:
            return self.task.sizes(schema, step)
        return [crowded.size for crowded in _unfinished(schema)]

    def cells(self, rows: Rows, schema: Schema, step: int) -> Iterator[np.ndarray]:
        if step < self.task.steps:
            yield from self.task.cells(rows, schema, step)
            return
        for crowded in _unfinished(schema):
            key = column_key(schema.columns[crowded.column])
            yield crowded.parts_of(from_origin(rows[key], columns_of(schema)[key].origin))

    def agree(
        self, schema: Schema, step: int, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        if step < self.task.steps - 1:
            return self.task.agree(schema, step, counts, min_count)
        if step < self.task.steps:
            agreed = super().agree(schema, step, counts, min_count)
            crowded = list(self._crowded(schema, counts))
        else:
            agreed = {name: part for name, part in schema.encoder.items() if name != "crowded"}
            pairs = zip(_unfinished(schema), counts, strict=True)
            crowded = [column.refined(own, min_count) for column, own in pairs]

        features, unfinished = list(agreed["bins"]), []
        for column in crowded:
            if column.starts and step < self.steps - 1:
                unfinished.append(list(column))
            elif column.edges:
                features.append(as_json(self._close_feature(column)))
        return agreed | {"bins": features} | ({"crowded": unfinished} if unfinished else {})

    def described(
        self, schema: Schema, counts: list[np.ndarray], min_count: float
    ) -> dict[str, Any]:
        agreed = super().described(schema, counts, min_count)
        columns = len(schema.columns)
        for column, coarse in enumerate(schema.encoder["coarse"]):
            if max(coarse["buckets"], default=0) >> (32 - FINE_BITS) == Kind.TEXT:
                with_rare = self.task.describe(
                    coarse, counts[column], min_count, columns, rare=True
                )
                agreed["columns"][column] = asdict(with_rare)
        return agreed

    def _crowded(self, schema: Schema, counts: list[np.ndarray]) -> Iterator[Crowded]:
        for column, coarse in enumerate(schema.encoder["coarse"]):
            if coarse["buckets"]:
                bins, mass, shift = fine_bins(coarse, counts[column])
                occupied = (bins >> (32 - shift) == Kind.NUMBER) & (mass > 0)
                starts, ends = (values_of((bins[occupied] + end) << shift) for end in (0, 1))
                yield Crowded.among(column, starts, ends, mass[occupied], self.max_bin)

    def _close_feature(self, crowded: Crowded) -> Feature:
        edges = sorted(crowded.edges)
        every = -(-len(edges) // (self.max_bin - 1))
        return Feature(crowded.column, Kind.NUMBER, tuple(edges[::every]), exact=True)


def _unfinished(schema: Schema) -> list[Crowded]:
    return [Crowded(*column) for column in schema.encoder.get("crowded", ())]
