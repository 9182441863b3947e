"""Made-up cells for the test vectors. They follow from the model alone, never from a user's row."""

import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from fl_app.config.data import Data
from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.data.contracts import contracts_of
from fl_app.data.values import SECONDS_A_DAY
from fl_app.export.table_inputs import Form, InputColumn
from fl_app.randomness import mix
from fl_app.tasks.encoders.bins import column_features_of
from fl_app.tasks.encoders.column import Column
from fl_app.tasks.encoders.column_cells import values_of
from fl_app.tasks.encoders.encoder import Schema

_START = 1_704_067_200  # of 2024
_BLANK_SHARE = 0.08
_OTHER_WORDS = ("new", " Two  Words. ", "Größe", "カード", "n/a", "yes", "No", "7", "5411")
_PREFIXES, _SUFFIXES = 4096, 1024  # of the made-up names that are searched for known hashes
_MAX_NAMES = 50


def generated_column(
    column: InputColumn, schemas: Sequence[Schema], random: np.random.Generator, count: int
) -> list[Any]:
    """Usual values, values on the edges of bins, known and new categories, and blanks."""
    pools: list[Sequence[Any]] = []
    if column.form == Form.CATEGORY:
        pools += [_OTHER_WORDS, *[_known_names(column)] * 3]
    else:
        pools += _number_pools(column, schemas, random, count)
    if column.is_string and column.form != Form.CATEGORY:
        pools.append([*column.contract.words, *_known_names(column)])
    pools = [pool for pool in pools if len(pool)]
    chosen = [pools[place] for place in random.integers(len(pools), size=count)]
    cells = [pool[random.integers(len(pool))] for pool in chosen]
    return [None if random.random() < _BLANK_SHARE else cell for cell in cells]


def generated_times(name: str, roles: Data, random: np.random.Generator, count: int) -> list[Any]:
    """Ascending times, minutes to days apart, spelled as the column of this name was."""
    seconds = _START + np.cumsum(np.rint(4 ** random.uniform(3, 9, count)))
    (contract,) = contracts_of(roles, [column_key(name)])
    return seconds.tolist() if contract.kind == "number" else _as_dates(seconds)


def _number_pools(
    column: InputColumn, schemas: Sequence[Schema], random: np.random.Generator, count: int
) -> list[Sequence[Any]]:
    agreed = column.counted[0]
    edges = np.array(_edges(column, schemas))
    if column.kind == Kind.DATE:
        centre, scale = agreed.date or (_START / SECONDS_A_DAY, 100.0)
        pools = [random.normal(centre, scale, count), edges]
        return [_as_dates(np.rint(days.clip(0, 60_000) * SECONDS_A_DAY)) for days in pools]
    centre, scale = agreed.number or (0.0, 1.0)
    usual = random.normal(centre, scale, count)
    below = np.nextafter(edges.astype(np.float32), np.float32(-np.inf))
    pools = [usual, usual.round(), edges, below.astype(np.float64), _common_numbers(agreed)]
    flags = [0.0, 1.0] if column.contract.kind == "flag" else []
    return [flags, *((pool + agreed.origin).tolist() for pool in pools)]


def _edges(column: InputColumn, schemas: Sequence[Schema]) -> list[float]:
    edges: list[float] = []
    for schema in schemas:
        for feature in column_features_of(schema) if "bins" in schema.encoder else ():
            is_own = column_key(schema.columns[feature.column]) == column.key
            if is_own and feature.kind == column.kind and not feature.cycle:
                edges += feature.edges
    return edges


def _common_numbers(column: Column) -> np.ndarray:
    starts = np.array(column.levels, np.int64) << column.shift
    return values_of(starts[starts >> 32 == Kind.NUMBER])


def _as_dates(seconds: np.ndarray) -> list[str]:
    return [str(moment).replace("T", " ") for moment in seconds.astype("datetime64[s]")]


def _known_names(column: InputColumn) -> list[str]:
    """A model holds only hashes. These are made-up names that happen to have the same."""
    places: list[int] = []
    for counted in column.counted:
        if counted.text_levels:
            is_known = np.isin(_made_up_hashes() >> counted.shift, list(counted.text_levels))
            places += np.flatnonzero(is_known)[:_MAX_NAMES].tolist()
    return [_made_up_name(*divmod(place, _SUFFIXES)) for place in places]


@cache
def _made_up_hashes() -> np.ndarray:
    """(prefixes * suffixes,). Between strings of one length, checksums combine by XOR."""

    def checksum(prefix: int, suffix: int) -> int:
        return zlib.crc32(_made_up_name(prefix, suffix).encode())

    prefixes = np.array([checksum(prefix, 0) for prefix in range(_PREFIXES)])
    suffixes = np.array([checksum(0, suffix) ^ prefixes[0] for suffix in range(_SUFFIXES)])
    return (mix((prefixes[:, None] ^ suffixes).ravel()) >> np.uint64(32)).astype(np.uint32)


def _made_up_name(prefix: int, suffix: int) -> str:
    def letters(number: int) -> str:
        return "".join(chr(ord("a") + int(digit, 16)) for digit in f"{number:03x}")

    return f"{letters(prefix)}-{letters(suffix)}"
