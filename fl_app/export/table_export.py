"""The export of a table in which each row stands for itself."""

import numpy as np
import pandas as pd

from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.values import SECONDS_A_DAY
from fl_app.export.generated_cells import generated_times
from fl_app.export.graph import Graph, Value
from fl_app.export.module_graphs import Features
from fl_app.export.table_inputs import read_cells
from fl_app.export.task_export import Feed, TaskExport, fed_cells
from fl_app.inference.saved_model import Model
from fl_app.inference.scorer import Batch, Scorer
from fl_app.tasks.table_task import HOUR, WEEKDAY, read_times

_UNIX_SECONDS, _ANY_SECONDS = (5e8, 5e9), (-1e11, 1e11)  # from 1985 to 2128, and any date
_TIME = "Seconds since 1970 in UTC. A time without an offset counts as UTC"


class TableExport(TaskExport):
    """Every column of the schema is an input, but the hour and the weekday come from the time."""

    def __init__(self, scorer: Scorer, graph: Graph) -> None:
        super().__init__(scorer, graph)
        self.has_calendar = any(HOUR in schema.columns for schema in self.schemas)
        self.columns = self.input_columns(derived=(HOUR, WEEKDAY))
        self.cells = read_cells(graph, self.columns, self.roles, self._calendar())

    def features(self, part: Model) -> Features:
        return self.cell_features(part, self.cells)

    def generated_rows(self, random: np.random.Generator, count: int) -> pd.DataFrame:
        written = [column for column in self.columns if column.name in self.roles.columns]
        rows = self.generated_cells(written, random, count)
        if self.roles.time:
            rows[self.roles.time] = generated_times(self.roles.time, self.roles, random, count)
        return rows

    def feed(self, batch: Batch) -> Feed:
        feed = {column.name: fed_cells(column, batch) for column in self.columns}
        if self.has_calendar:
            seconds, _ = read_times(batch.frame, self.roles, "the input")
            feed[str(self.roles.time)] = seconds[batch.rows.positions]
        return feed

    def _calendar(self) -> dict[str, Value]:
        if not self.has_calendar:
            return {}
        name = str(self.roles.time)
        seconds = self.graph.input(name, np.float64, _TIME)
        (contract,) = contracts_of(self.roles, [column_key(name)])
        # `predict` gives no score without a time, and no hour to a number that is no Unix time.
        first, last = _UNIX_SECONDS if contract.kind == "number" else _ANY_SECONDS
        self.graph.flag((~((seconds > first) & (seconds < last))).with_axis())
        hours = (seconds / 3600).apply("Floor")
        days = (seconds / SECONDS_A_DAY).apply("Floor")
        return {HOUR: hours % 24, WEEKDAY: (days + 3) % 7}  # 1970 began on a Thursday
