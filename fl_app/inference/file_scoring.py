"""Scoring a file that may be larger than memory."""

import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.columns import column_key, find_column
from fl_app.data.harmonising import renamed
from fl_app.data.reading import read_chunks
from fl_app.data.sorting import sorted_by
from fl_app.data.writing import write_csv
from fl_app.errors import UserError
from fl_app.inference.history import Read, history_for
from fl_app.inference.scorer import CELLS_AT_ONCE, PROBLEM, Scorer, as_frame
from fl_app.inference.totals import Totals
from fl_app.log import log

_ROWS_AT_ONCE = 100_000


class Written(NamedTuple):
    """What an output file holds."""

    rows: int
    problems: int  # rows with a note
    unscored: int
    first_problem: str


@dataclass(frozen=True)
class _Parts:
    """A file as mapped tables of so many rows. Each pass reads it anew."""

    scorer: Scorer
    file: Path
    rows: int

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for frame in read_chunks(self.file, self.scorer.reading, self.rows):
            yield self.scorer.mapped(frame, self.file.name)


def score_file(
    scorer: Scorer,
    path: Path,
    keep: Sequence[str],
    totals: Totals,
    history: Path | None,
    explain: int,
) -> Iterator[pd.DataFrame]:
    """The results in the file's order, after the `keep` columns. `history` has earlier rows."""
    width = max(1, len(scorer.model.spec.agreed.columns))
    chunk = min(_ROWS_AT_ONCE, max(1000, CELLS_AT_ONCE // width))

    frames, keep = iter(_Parts(scorer, path, chunk)), renamed(keep, scorer.reading, "keep")
    kept = set(map(column_key, keep))
    keep = [*(name for name in scorer.row_names if column_key(name) not in kept), *keep]
    memory = history_for(scorer, required=history is not None)
    if memory is None:
        return _score_frames(scorer, scorer.read_mapped, frames, path.name, keep, totals, explain)
    earlier = _Parts(scorer, history, chunk) if history else None
    read = memory.reader(_Parts(scorer, path, chunk), earlier, path.name)
    frames = memory.brought_together(frames, keep, path.name)
    tables = _score_frames(scorer, read, frames, path.name, keep, totals, explain)
    if not memory.reorders:
        return tables
    return sorted_by(tables, lambda table: table.index.to_numpy(), scorer.block)


def write_results(tables: Iterable[pd.DataFrame], file: BinaryIO) -> Written:
    """Write a CSV file. It has a `problem` column only if a row has one, which may be the last."""
    sizes: list[int] = []
    problems, unscored, first = 0, 0, ""
    with TemporaryFile() as spool:  # it has no name, so nobody else can have written the pickles
        for table in tables:
            places = np.flatnonzero(table[PROBLEM].notna() if PROBLEM in table else [])
            if len(places) and not problems:
                first = f"row {sum(sizes) + places[0] + 1:,}, {table[PROBLEM].iloc[places[0]]}"
            problems += len(places)
            unscored += int(table["prediction"].isna().sum())
            sizes.append(len(table))
            pickle.dump(table, spool)
        spool.seek(0)
        for number in range(len(sizes)):
            table = pickle.load(spool)
            if problems and PROBLEM not in table:
                table[PROBLEM] = None
            write_csv(table, file, header=not number)
    return Written(sum(sizes), problems, unscored, first)


def _score_frames(
    scorer: Scorer,
    read: Read,
    frames: Iterable[pd.DataFrame],
    where: str,
    keep: Sequence[str],
    totals: Totals,
    explain: int,
) -> Iterator[pd.DataFrame]:
    """The results have the index of their frame."""
    for number, frame in enumerate(frames):
        if scorer.reading.header and not number:
            _check_lone_header(list(frame.columns), scorer.roles, where)
        kept = frame[[find_column(frame.columns, name, "keep", where) for name in keep]]
        batch = read(frame.reset_index(drop=True), where, totals)
        for span, results in scorer.score(batch, totals, explain):
            own = kept.iloc[span.start : span.stop]
            taken = {*results, PROBLEM}
            own = own.rename(columns={name: f"{name} (input)" for name in own if name in taken})
            yield batch.selected(pd.concat([own, as_frame(results, own.index)], axis=1), span)


def _check_lone_header(names: list[str], roles: Data, where: str) -> None:
    """A plain list of texts must not lose its first to the header."""
    known = map(column_key, [roles.text or "", *roles.texts])
    if roles.text and len(names) == 1 and column_key(names[0]) not in known:
        doubt = (
            f'The header of {where} is "{names[0][:40]}", not "{roles.text}"; for a plain list of '
            "texts, set data.header=false data.delimiter=tab."
        )
        if len(names[0].split()) > 2:
            raise UserError(doubt)
        if re.search("[,;|]", names[0]):
            raise UserError(
                f"{where} was read as one column; name its separator with data.delimiter."
            )
        log.warning("%s", doubt)
