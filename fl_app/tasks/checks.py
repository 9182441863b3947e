"""What would mislead: odd classes, too few different rows, ids and columns that tell the label."""

import shlex
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.blanks import USUALLY_BLANK
from fl_app.data.columns import column_key
from fl_app.data.labels import class_indices, is_yes_or_no, label_key
from fl_app.data.marks import DAY, currencies
from fl_app.data.times import clock_column
from fl_app.data.values import parse_date, text_of, texts
from fl_app.errors import UserError
from fl_app.randomness import generator
from fl_app.tasks.encoders.column_cells import CELL, Kind
from fl_app.tasks.leaks import leaks
from fl_app.tasks.numeric_labels import has_quantity, in_bands
from fl_app.tasks.task import Rows

_SAMPLE_ROWS = 10_000
_MIN_ROWS = 50
_MANY_VALUES = 50
_SPELLINGS_CHECKED = 1000
_RARE_SHARE = 0.02
_NUMERIC = r"(?:\S{1,3} )?[-+]?\d[\d\W]*(?:\pL{1,9}[\d\W]*)?"  # digits and at most one word


def data_warnings(rows: Rows, classes: tuple[str, ...], data: Data) -> Iterator[str]:
    """One sentence for each, judged on a sample of the rows."""
    yield from _mixed_currencies(rows, data)
    if has_quantity(data):
        rows = in_bands(rows)
        classes = tuple(rows.labels.categories)
    elif data.label and not data.classes:
        yield from _class_warnings(classes)
        yield from _rare_beside_two(rows, classes)
    if len(rows) < _MIN_ROWS:
        return
    sample = _sample(rows)
    units = len(np.unique(sample.keys))
    if units < _MIN_ROWS // 2 and not data.time:
        kind = "different rows" if rows.cases is None else "cases"
        if data.group:
            kind = "groups"
        yield (
            f"There are only {units} {kind}, and each stays within one split, so the metrics "
            "depend much on the seed."
        )
    remedy = "with data.drop" if rows.cases is None else "of data.attributes"
    yield from _column_warnings(sample, f"leave it out {remedy}")
    for leak in leaks(rows, sample, classes, in_part=not has_quantity(data)):
        yield f"{leak}; if it is not known at prediction time, leave it out {remedy}."


def refuse_only_text(rows: Rows) -> None:
    """Stop a table's run if its columns are free text, and perhaps others that never vary."""
    if len(rows) < _MIN_ROWS:
        return
    rows = _sample(rows)
    filled = {}
    for name in rows.columns:
        cells = rows[column_key(name)]
        if cells.dtype != CELL:
            return
        if (cells != cells[0]).any():
            filled[name] = cells[cells["kind"] != Kind.BLANK]
    if filled and all(map(_is_free_text, filled.values())):
        name = max(filled, key=lambda name: len(filled[name]))
        raise UserError(
            f'The table has nothing to learn from but ids or free text, as in "{name}"; to learn '
            f"from its words, add {_text_task_arguments(name)}"
        )


def misread(frame: pd.DataFrame, rows: Rows, data: Data) -> Iterator[str]:
    """Cells that do not fit their column, and columns in a spelling that is not known."""
    names = {column_key(name): name for name in frame.columns}
    declared = set(map(column_key, data.categories))
    for contract in data.contracts:
        if contract.is_time and contract.marks == (DAY,) and (clock := clock_column(frame)):
            role, name = "order" if data.order else "time", names[contract.key]
            yield (
                f'Column "{name}" has no time of day, so the rows of a day tie; if "{clock}" holds '
                f"it, set {shlex.quote(f'data.{role}={name},{clock}')}"
            )
        if not rows.has_cells(contract.key) or contract.key in declared:
            continue
        name, kinds = names[contract.key], rows[contract.key]["kind"]
        words = rows.positions[kinds == Kind.TEXT]
        if not len(words):
            continue
        # Under data.raw a column has no kind, but its owner should still hear of misfits.
        typed = rows[contract.key]["value"][np.isin(kinds, [Kind.NUMBER, Kind.DATE])]
        # Beside yes and no, a word such as `unknown` is a third answer.
        mostly_typed = len(typed) > 10 * len(words) and not np.isin(typed, [0, 1]).all()
        if not contract.has_codes and (contract.kind or mostly_typed):
            expected = "dates" if (kinds == Kind.DATE).any() else "numbers"
            example = text_of(frame[name].iloc[words.min()]) or ""
            yield (
                f'Column "{name}" holds {expected}, but {len(words):,} of its cells do not, such '
                f'as "{example[:40]}". A common one counts as a category, and a rare one as blank.'
            )
        else:
            yield from _unknown_spelling(
                frame[name].iloc[words[:: len(words) // _SPELLINGS_CHECKED + 1]]
            )


def _sample(rows: Rows) -> Rows:
    random = generator(0, "suspects")
    return rows.take(random.choice(len(rows), min(len(rows), _SAMPLE_ROWS), replace=False))


def _is_free_text(cells: np.ndarray) -> bool:
    """Whether they are words that seldom repeat."""
    distinct = len(np.unique(cells["value"]))
    return bool((cells["kind"] == Kind.TEXT).mean() > 0.9 and distinct > len(cells) / 2)


def _text_task_arguments(name: str) -> str:
    return shlex.join(["task=spam", f"data.text={name}"])


def _mixed_currencies(rows: Rows, data: Data) -> Iterator[str]:
    names = {column_key(name): name for name in rows.columns}
    for contract in data.contracts:
        found = currencies(contract.marks)
        if len(found) > 1:
            yield (
                f'Column "{names.get(contract.key, contract.key)}" mixes the currencies '
                f"{' and '.join(found)}, which are taken as they stand; convert them to one."
            )


def _unknown_spelling(cells: pd.Series) -> Iterator[str]:
    spelled = texts(cells).dropna()
    numeric = spelled[spelled.str.fullmatch(_NUMERIC) & ~spelled.str.isdigit()]
    if 2 * len(numeric) > len(spelled) and numeric.nunique() > _MANY_VALUES // 2:
        # Of times in GMT and IST, only the latter show what is wrong.
        example = max(numeric, key=lambda cell: np.isnan(parse_date(cell)).all())
        yield (
            f'Column "{cells.name}" has cells such as "{example[:40]}" that are read as '
            "text; save numbers and dates plainly, or list the column in data.categories."
        )


def _class_warnings(classes: tuple[str, ...]) -> Iterator[str]:
    for name in classes:
        is_third_answer = label_key(name) == "none" and is_yes_or_no(set(classes) - {name})
        if label_key(name) in USUALLY_BLANK or is_third_answer:
            yield (
                f'"{name}" is taken for a class; if it stands for no label, list the real classes '
                "in data.classes."
            )
    if len(classes) > _MANY_VALUES and all(
        label_key(name).lstrip("-").isdigit() for name in classes
    ):
        yield (
            f"Each of the label's {len(classes)} numbers is taken for a class; if it is a "
            "quantity, set task.predict=number."
        )


def _rare_beside_two(rows: Rows, classes: tuple[str, ...]) -> Iterator[str]:
    """Too many rows to leave out unasked, but they may still be slips in a job of two classes."""
    counts = np.bincount(class_indices(rows.labels, classes), minlength=len(classes))
    by_size = np.argsort(-counts, kind="stable")
    if 0 < counts[by_size[2:]].sum() <= _RARE_SHARE * len(rows):
        first, second, third = (classes[place][:40] for place in by_size[:3])
        yield (
            f'Nearly all rows are "{first}" or "{second}", but rare labels such as "{third}" make '
            f"{len(classes)} classes, which have no threshold or alerts. If they are slips, list "
            "the two in data.classes."
        )


def _column_warnings(rows: Rows, remedy: str) -> Iterator[str]:
    for name in rows.columns:
        cells = rows[column_key(name)]
        if cells.dtype != CELL:
            continue
        distinct = np.unique(cells["value"])
        whole = not (cells["kind"] == Kind.DATE).any() and not (distinct % 1).any()
        if _is_free_text(cells):
            yield (
                f'Column "{name}" looks like an id or free text, and its values are too rare to '
                f"learn from; {remedy}, or read it with {_text_task_arguments(name)}"
            )
        elif whole and len(distinct) > 0.99 * len(rows):
            yield f'Column "{name}" looks like an id; if it is one, {remedy}.'
