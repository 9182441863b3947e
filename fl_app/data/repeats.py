"""Rows that repeat in every cell, as those of overlapping exports and of retried requests do."""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from fl_app.data.columns import ROW_NAMES, column_key
from fl_app.data.records import Records
from fl_app.data.values import text_of

_QUARTER_HOUR = 900  # seconds; every time zone is a whole number of them from UTC
_MANY_DAYS = 0.02  # a share of the times; by chance one in 900 falls on a quarter hour


def digest(content: Any) -> int:
    """A signed 64-bit hash of texts, numbers and tuples of them, the same in every process."""
    return int.from_bytes(
        hashlib.blake2b(repr(content).encode(), digest_size=8).digest(), signed=True
    )


def row_hashes(frame: pd.DataFrame | Records, without: str | None = None) -> list[int]:
    """A hash of each row's filled cells but that of one column, in whatever order they stand."""
    by_key = {column_key(name): name for name in _telling_columns(frame)}
    by_key.pop(column_key(without or ""), None)
    keys = sorted(by_key)
    names = [by_key[key] for key in keys]
    columns = [
        frame[name] if isinstance(frame, Records) else frame[name].tolist() for name in names
    ]
    return [
        digest([(key, text) for key, text in zip(keys, map(text_of, row), strict=True) if text])
        for row in zip(*columns, strict=True)
    ]


def _frame_hashes(frame: pd.DataFrame) -> np.ndarray:
    """(N,) int64 that are equal where `row_hashes` are. Each distinct cell is spelled only once."""
    hashes = np.zeros(len(frame), np.int64)
    for name, cells in frame[_telling_columns(frame)].items():
        if cells.dtype == object:  # which may hold lists, or both 1 and True
            codes, distinct = np.arange(len(cells)), cells
        else:
            codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        key, texts = column_key(name), map(text_of, distinct.tolist())
        hashes += np.array([digest((key, text)) if text else 0 for text in texts], np.int64)[codes]
    return hashes


def hash_of_others(frame: pd.DataFrame | Records, names: Collection[str]) -> Any:
    """(N,): a hash of the cells outside these columns, to stand in for them."""
    keys = set(map(column_key, names))
    others = [name for name in _telling_columns(frame) if column_key(name) not in keys]
    if not others:
        return [0] * len(frame)
    if isinstance(frame, Records):
        return row_hashes(Records({name: frame[name] for name in others}, len(frame)))
    return pd.util.hash_pandas_object(frame[others].astype("str"), index=False).to_numpy(np.int64)


def _telling_columns(frame: pd.DataFrame | Records) -> list[str]:
    """Without row names, which each export counts anew."""
    return [name for name in frame.columns if not ROW_NAMES.fullmatch(name)]


class Repeats(NamedTuple):
    """The rows that repeat an earlier one. At a coarse time, equal rows may well be real."""

    places: np.ndarray  # of those whose times go down to the second
    originals: np.ndarray  # for each of them, the place of the first such row
    coarse: int = 0  # how many others there are

    @classmethod
    def among(
        cls, parts: Iterable[pd.DataFrame | Records], alike: np.ndarray, precise: np.ndarray
    ) -> Self:
        """In the parts of one table. Only the rows at the ascending places `alike` are compared.

        `precise` (N,) is from `has_seconds`. Without any such row, the parts are not read.
        """
        if not len(alike):
            return cls(alike, alike)
        hashes: list[int] = []
        start = 0
        for part in parts:
            own = alike[(alike >= start) & (alike < start + len(part))] - start
            if isinstance(part, Records):
                hashes += np.array(row_hashes(part))[own].tolist()
            else:
                hashes += _frame_hashes(part.iloc[own]).tolist()
            start += len(part)
        _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        originals = alike[firsts[inverse]]
        is_repeat = originals != alike
        is_sure = is_repeat & precise[alike]
        return cls(alike[is_sure], originals[is_sure], int((is_repeat & ~is_sure).sum()))

    def notices(self, noun: str) -> Iterator[str]:
        """What a user is told of them. `noun` is a plural."""
        if len(self.places):
            yield (
                f"{len(self.places):,} {noun} repeat another in every cell, down to the second, "
                "as in overlapping exports. Each counts once."
            )
        if self.coarse:
            yield (
                f"{self.coarse:,} {noun} repeat another in every cell. They all count, since their "
                "times have no seconds; if exports overlap, remove the repeats."
            )


NO_REPEATS = Repeats(np.zeros(0, np.int64), np.zeros(0, np.int64))


def has_seconds(seconds: np.ndarray, each_alone: bool) -> np.ndarray:
    """(N,): whether each time goes down to the second.

    One shows it for all, unless `each_alone`, or unless many have only a day, as in logs that are
    partly kept by hand.
    """
    seconds = np.round(seconds, 3)
    shows = seconds % 60 > 0
    may_be_midnight = seconds % _QUARTER_HOUR == 0
    if each_alone or may_be_midnight.sum() > _MANY_DAYS * len(seconds):
        return shows
    return np.full(len(shows), shows.any())
