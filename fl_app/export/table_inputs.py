"""A table's columns as the inputs of a graph, and as the cells that its encoders read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from fl_app.config.column_contract import Contract
from fl_app.config.data import Data
from fl_app.data.cells import CELL, Kind
from fl_app.data.codes import ANSWER_HASHES, IS_YES, hash_words
from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.values import SECONDS_A_DAY
from fl_app.export.categories import (
    BLANK,
    ONE,
    OTHER_NUMBER,
    TEXT,
    ZERO,
    category_codes,
    lookup_by_column,
    mixed_cells,
)
from fl_app.export.graph import Graph, NotExportable, Value, as_columns, concatenate
from fl_app.tasks.encoders.column import Column, columns_of
from fl_app.tasks.encoders.column_cells import codes, values_of
from fl_app.tasks.encoders.encoder import Schema


class Form(Enum):
    """How the caller gives a column."""

    NUMBER = "A number, with 1 for yes and 0 for no, or NaN for a blank"
    DATE = "Seconds since 1970 in UTC, or NaN for a blank. A time without an offset counts as UTC"
    CATEGORY = "The category as it is written, or an empty string for a blank"
    NUMBER_OR_WORD = "A number such as -1234.5, a word, or an empty string for a blank"
    DATE_OR_WORD = "Seconds since 1970 in UTC as digits, a word, or an empty string for a blank"


_STRINGS = (Form.CATEGORY, Form.NUMBER_OR_WORD, Form.DATE_OR_WORD)


@dataclass(frozen=True)
class InputColumn:
    """One column that the caller gives."""

    name: str
    form: Form
    contract: Contract
    counted: Sequence[Column]  # by each part of the model that uses it

    @property
    def key(self) -> str:
        """Its `column_key`."""
        return self.contract.key

    @property
    def is_string(self) -> bool:
        """Whether it comes as strings, and not as doubles."""
        return self.form in _STRINGS

    @property
    def kind(self) -> Kind:
        """Of the cells that the graph holds as numbers."""
        return Kind.DATE if self.form in (Form.DATE, Form.DATE_OR_WORD) else Kind.NUMBER


def input_column(name: str, roles: Data, schemas: Sequence[Schema]) -> InputColumn:
    """How a column is given, from its contract and from what the parts of a model know of it."""
    key = column_key(name)
    (contract,) = contracts_of(roles, [key])
    counted = [columns_of(schema)[key] for schema in schemas if key in columns_of(schema)]
    if key not in map(column_key, (*roles.columns, *roles.attributes)):  # a feature of history
        return InputColumn(name, Form.NUMBER, contract, counted)
    has_dates = any(column.date for column in counted)
    has_numbers = any(column.number and not column.hidden for column in counted)
    if not contract.kind and has_dates and has_numbers:
        raise NotExportable(f'A model whose column "{name}" holds both numbers and dates')
    has_words = contract.words or any(column.text_levels for column in counted)
    is_date = contract.kind == "date" or (has_dates and not contract.kind)
    if contract.has_codes:
        form = Form.CATEGORY
    elif has_words or not (contract.kind or has_dates or has_numbers):
        form = Form.DATE_OR_WORD if is_date else Form.NUMBER_OR_WORD
    else:
        form = Form.DATE if is_date else Form.NUMBER
    return InputColumn(name, form, contract, counted)


@dataclass(frozen=True)
class Cells:
    """The cells of N rows. A column of numbers and words has a place in both matrices."""

    numbers: Value  # (N, n) float64: numbers and days, and NaN for other cells. The last is all NaN
    number_places: Mapping[tuple[str, Kind], int]
    codes: Value | None  # (N, c), see `categories`
    code_places: Mapping[str, int]

    def values(self, wanted: Sequence[tuple[str, Kind]], schema: Schema) -> Value:
        """(N, len(wanted)) each column's cells of one kind, with its `origin` off the numbers."""
        values = self.numbers.take([self.number_places.get(one, -1) for one in wanted])
        columns = columns_of(schema)
        origins = [columns[key].origin * (kind == Kind.NUMBER) for key, kind in wanted]
        return values - origins if any(origins) else values

    def codes_of(self, keys: Sequence[str], schema: Schema) -> Value:
        """(N, len(keys)) the columns' codes, with yes and no in one spelling where agreed."""
        found = self._plain_codes(keys)
        no, yes = (TEXT | code for code in hash_words(["no", "yes"]).tolist())
        answers = {ZERO: no, ONE: yes}
        for code, is_yes in zip(ANSWER_HASHES.tolist(), IS_YES, strict=True):
            answers[TEXT | code] = yes if is_yes else no
        tables = [answers if columns_of(schema)[key].answers else {} for key in keys]
        if not any(tables):
            return found
        respelled = lookup_by_column(found, tables, default=-1)
        return (respelled < 0).where(found, respelled)

    def _plain_codes(self, keys: Sequence[str]) -> Value:
        """A column that comes as doubles holds only blanks and numbers."""
        if self.codes and set(keys) <= self.code_places.keys():
            return self.codes.take([self.code_places[key] for key in keys])
        number = self.numbers.graph.value(OTHER_NUMBER, np.int64)
        blocks = [self.numbers.is_nan().where(BLANK, number), *filter(None, [self.codes])]
        places = {key: place for (key, _), place in self.number_places.items()}
        first = len(self.number_places) + 1
        places |= {key: first + place for key, place in self.code_places.items()}
        return concatenate(blocks).take([places[key] for key in keys])


def read_cells(
    graph: Graph, columns: Sequence[InputColumn], roles: Data, derived: Mapping[str, Value]
) -> Cells:
    """Add an input for each column. `derived` has further (N,) numbers by their keys."""
    given = {
        column.key: graph.input(
            column.name, object if column.is_string else float, column.form.value
        )
        for column in columns
    }
    doubles = [column for column in columns if not column.is_string]
    categories = [column for column in columns if column.form == Form.CATEGORY]
    mixed = [column for column in columns if column.is_string and column not in categories]
    numbers, words = [], []

    vectors = [*derived.values(), *(given[column.key] for column in doubles)]
    if vectors:
        values = as_columns(concatenate(vectors), len(vectors))
        graph.flag(values.apply("IsInf", dtype=bool))
        numbers.append(values)
    if mixed:
        strings = concatenate([given[column.key] for column in mixed])
        cells = mixed_cells(strings, [column.contract for column in mixed])
        numbers.append(cells.numbers)
        words.append(cells.codes)
    if categories:
        strings = concatenate([given[column.key] for column in categories])
        contracts = [column.contract for column in categories]
        words.append(category_codes(strings, contracts, set(map(column_key, roles.categories))))

    kinds = [(key, Kind.NUMBER) for key in derived]
    kinds += [(column.key, column.kind) for column in doubles + mixed]
    if numbers:
        matrix = concatenate(numbers).padded(0, 1, np.nan)
    else:
        matrix = graph.value(np.nan).apply("Expand", graph.rows()).with_axis()
    if any(kind == Kind.DATE for _, kind in kinds):
        matrix = matrix / [*(SECONDS_A_DAY if kind == Kind.DATE else 1 for _, kind in kinds), 1]
    return Cells(
        numbers=matrix,
        number_places={one: place for place, one in enumerate(kinds)},
        codes=concatenate(words) if words else None,
        code_places={column.key: place for place, column in enumerate(mixed + categories)},
    )


def lowest_values(wanted: np.ndarray) -> np.ndarray:
    """For each code of a number or a date, the lowest float64 that has at least this code.

    Cells are compared in single precision. With these thresholds the graph need not round them.
    """
    bits = wanted.astype(np.uint64) & np.uint64(2**32 - 1)
    cells = np.zeros(len(wanted), CELL)
    cells["value"] = (values_of(bits - np.uint64(1)) + values_of(bits)) / 2
    return np.where(codes(cells) >= bits, cells["value"], np.nextafter(cells["value"], np.inf))
