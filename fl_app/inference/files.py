"""Scoring a file that may be larger than memory."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.columns import column_key, find_column
from fl_app.data.events import transition_column
from fl_app.data.labels import categories
from fl_app.data.reading import read_chunks
from fl_app.data.sorting import regrouped
from fl_app.data.writing import write_csv
from fl_app.errors import UserError
from fl_app.inference.scorer import CELLS_AT_ONCE, PROBLEM, Scorer, as_frame
from fl_app.inference.totals import Totals
from fl_app.log import log
from fl_app.randomness import hash_texts
from fl_app.tasks.task import column

_ROWS_AT_ONCE = 100_000
_EVENTS_AT_ONCE = 400_000
_LOTS_OF_CASES = 64  # one of them must fit in memory


class Written(NamedTuple):
    """What an output file holds."""

    rows: int
    problems: int
    first_problem: str


def score_file(
    scorer: Scorer, path: Path, keep: Sequence[str], totals: Totals
) -> Iterator[pd.DataFrame]:
    """The results in the file's order, after the `keep` columns."""
    width = max(1, len(scorer.model.spec.agreed.columns))
    chunk = min(_ROWS_AT_ONCE, max(1000, CELLS_AT_ONCE // width))
    frames = read_chunks(path, scorer.reading, chunk)
    if not scorer.model.task.has_cases:
        return _score_frames(scorer, frames, path.name, keep, totals)

    def lot_of_case(frame: pd.DataFrame) -> np.ndarray:
        ids = categories(column(frame, scorer.roles, "case", path.name))
        hashes = np.append(hash_texts(ids.categories.tolist()), np.uint64(0))
        return hashes[ids.codes] % _LOTS_OF_CASES

    # A case's events may lie anywhere in the file, so they are brought together and back again.
    cases = regrouped(_events(frames, scorer.roles, keep), lot_of_case, _EVENTS_AT_ONCE)
    tables = _score_frames(scorer, cases, path.name, keep, totals)
    size = min(scorer.block, _ROWS_AT_ONCE)
    return regrouped(tables, lambda table: table.index // size, size)


def write_results(tables: Iterable[pd.DataFrame], file: BinaryIO) -> Written:
    """Write a CSV file. It has a `problem` column only if a row has one, which may be the last."""
    sizes: list[int] = []
    problems, first = 0, ""
    with TemporaryFile() as spool:  # it has no name, so nobody else can have written the pickles
        for table in tables:
            places = np.flatnonzero(table[PROBLEM].notna() if PROBLEM in table else [])
            if len(places) and not problems:
                first = f"row {sum(sizes) + places[0] + 1:,}, {table[PROBLEM].iloc[places[0]]}"
            problems += len(places)
            sizes.append(len(table))
            pickle.dump(table, spool)
        spool.seek(0)
        for number in range(len(sizes)):
            table = pickle.load(spool)
            if problems and PROBLEM not in table:
                table[PROBLEM] = None
            write_csv(table, file, header=not number)
    return Written(sum(sizes), problems, first)


def _score_frames(
    scorer: Scorer, frames: Iterable[pd.DataFrame], where: str, keep: Sequence[str], totals: Totals
) -> Iterator[pd.DataFrame]:
    """The results have the index of their frame."""
    for number, frame in enumerate(frames):
        if scorer.reading.header and not number:
            _check_lone_header(list(frame.columns), scorer.roles, where)
        kept = frame[[find_column(frame.columns, name, "keep", where) for name in keep]]
        batch = scorer.read(frame.reset_index(drop=True), where, totals)
        for span, results in scorer.score(batch, totals):
            own = kept.iloc[span.start : span.stop]
            taken = {*results, PROBLEM}
            own = own.rename(columns={name: f"{name} (input)" for name in own if name in taken})
            yield pd.concat([own, as_frame(results, own.index)], axis=1)


def _check_lone_header(names: list[str], roles: Data, where: str) -> None:
    """A plain list of texts must not lose its first to the header."""
    if roles.text and len(names) == 1 and column_key(names[0]) != column_key(roles.text):
        doubt = (
            f'The header of {where} is "{names[0][:40]}", not "{roles.text}"; for a plain list of '
            "texts, set data.header=false data.delimiter=tab."
        )
        if len(names[0].split()) > 2:
            raise UserError(doubt)
        log.warning("%s", doubt)


def _events(
    frames: Iterable[pd.DataFrame], roles: Data, keep: Sequence[str]
) -> Iterator[pd.DataFrame]:
    """The columns in use, indexed by the place in the file."""
    names = filter(None, [roles.case, roles.activity, roles.order, *roles.attributes, *keep])
    needed = set(map(column_key, names))
    start = 0
    for frame in frames:
        optional = filter(None, [roles.client, roles.label, transition_column(frame)])
        used = needed | set(map(column_key, optional))
        # If one is missing all stay, so that the error can name the nearest.
        if needed <= set(map(column_key, frame.columns)):
            frame = frame[[name for name in frame.columns if column_key(name) in used]]
        yield frame.set_axis(range(start, start + len(frame)))
        start += len(frame)
