"""A column of yes and no that the parties spell in different ways.

A cell alone cannot tell: `N` and `F` may be two categories. So the summed histogram decides, which
under DP is noised already, and the schema keeps the decision.
"""

import numpy as np

from fl_app.data.codes import ANSWER_HASHES, IS_YES, hash_words
from fl_app.tasks.encoders.column_cells import CELL, FINE_BITS, Kind, codes

_NO, _YES = hash_words(["no", "yes"])


def _buckets(kind: Kind, values: np.ndarray) -> np.ndarray:
    """(pairs, 2): the coarse buckets of a no and a yes, from such values in turns."""
    cells = np.array([(kind, value) for value in values], CELL)
    return (codes(cells).view(np.int64) >> FINE_BITS).reshape(-1, 2)


_LETTERS = _buckets(Kind.TEXT, hash_words(["n", "y", "f", "t"]))
_WORDS = _buckets(Kind.TEXT, hash_words(["no", "yes", "false", "true", "0", "1"]))
_PAIRS = np.concatenate([_LETTERS, _WORDS, _buckets(Kind.NUMBER, np.arange(2))])


def spells_answers_variously(histogram: np.ndarray, noised: bool) -> bool:
    """Whether a coarse histogram has several spellings of them, and at most one other word."""
    if (histogram[_PAIRS] > 0).any(axis=1).sum() < 2:
        return False
    kinds = np.setdiff1d(np.flatnonzero(histogram), _PAIRS) >> (32 - FINE_BITS)
    others = kinds[kinds != Kind.BLANK].tolist()
    noes, yeses = (histogram[_LETTERS] > 0).T
    if (noes == yeses).all():
        return others in ([], [Kind.TEXT])
    # A letter without its opposite may mean anything, but noise hides a rare yes.
    return bool(noised and not others and noes.sum() == 1 and not yeses.any())


def counted_in_one_spelling(histogram: np.ndarray) -> np.ndarray:
    """The coarse histogram that `in_one_spelling` would have given."""
    merged = histogram.copy()
    merged[_PAIRS] = 0
    merged[_WORDS[0]] = histogram[_PAIRS].sum(axis=0)
    return merged


def in_one_spelling(cells: np.ndarray) -> np.ndarray:
    """A copy of the cells, with each yes and no as that word."""
    is_number, is_text = cells["kind"] == Kind.NUMBER, cells["kind"] == Kind.TEXT
    respelled = cells.copy()
    for answer, word in enumerate((_NO, _YES)):
        written = is_text & np.isin(cells["value"], ANSWER_HASHES[answer == IS_YES])
        respelled[written | (is_number & (cells["value"] == answer))] = Kind.TEXT, word
    return respelled
