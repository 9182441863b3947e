"""How one party's cells of a column differ from the federation's counts of it."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtrc

from fl_app.data.cells import cells_of
from fl_app.data.codes import SHORT_DIGITS, hash_words, short_numbers
from fl_app.tasks.encoders.column import Column
from fl_app.tasks.encoders.column_cells import FINE_BITS, Kind, codes, values_of

ENOUGH = 30  # cells on each side
_VARIED = 10  # different numbers; fewer may be codes of the party's own
_FAR, _NEAR = 5, 2  # as powers of two
_FEW = 0.1  # of the cells
_KIND_BUCKETS = 1 << (32 - FINE_BITS)
_NUMBER_BUCKETS = Kind.NUMBER * _KIND_BUCKETS + np.arange(_KIND_BUCKETS)
_KIND_NAMES = {Kind.NUMBER: "numbers", Kind.DATE: "dates", Kind.TEXT: "text"}
_ZERO = 1e-30
_BY_CHANCE = 1e-4


class Poll(NamedTuple):
    """The difference that most cells speak for."""

    lead: float  # of the cells for it over those against; one cell moves this by at most 1
    difference: str | None


def coarse_histogram(cells: np.ndarray) -> dict[str, Any]:
    """The exact histogram of (N,) cells, as the schema has it."""
    buckets, counts = np.unique(codes(cells).view(np.int64) >> FINE_BITS, return_counts=True)
    return {"buckets": buckets, "counts": counts}


def difference(cells: np.ndarray, agreed: dict[str, Any], parties: int) -> str | None:
    """A gross difference between one party's (N,) cells and the others in an exact histogram."""
    cells, everyone = _comparable(cells, agreed)
    own = np.bincount(codes(cells).view(np.int64) >> FINE_BITS, minlength=len(everyone))
    others = np.maximum(everyone - own, 0)
    own_kind, other_kind = _usual_kind(own, 0.9), _usual_kind(others, 0.5)
    if own_kind is None or other_kind is None:
        return None
    if own_kind != other_kind:
        kinds = np.arange(len(everyone)) // _KIND_BUCKETS
        filled = kinds != Kind.BLANK
        sides = kinds[filled] == own_kind, kinds[filled] == other_kind
        stands_apart = _stands_apart(own[filled], others[filled], *sides, parties)
        return _other_kind(own_kind, other_kind) if stands_apart else None
    if own_kind != Kind.NUMBER or len(np.unique(cells["value"][:10_000])) < _VARIED:
        return None

    powers, own_sizes = _by_magnitude(own)
    _, other_sizes = _by_magnitude(others)
    if min(own_sizes.sum(), other_sizes.sum()) < ENOUGH:
        return None
    middle = _quantile(powers, own_sizes, 0.5)
    gap = middle - _quantile(powers, other_sizes, 0.5)
    if abs(gap) < _FAR or (gap < 0 and _has_both_signs(others)):
        return None
    sides = abs(powers - middle) <= _NEAR, abs(powers - middle + gap) <= _NEAR
    if not _stands_apart(own_sizes, other_sizes, *sides, parties):
        return None
    return _other_unit("larger" if gap > 0 else "smaller")


def votes(cells: np.ndarray, agreed: dict[str, Any], rows: float, threshold: float) -> Poll:
    """Let each of the (N,) cells vote on a noised histogram, which has counted them too.

    Noise hides scattered values, so the histogram may show only a part of the federation's `rows`.
    A few different numbers cannot lead by `threshold`, however often they occur.
    """
    cells, everyone = _comparable(cells, agreed)
    usual = _usual_kind(everyone, 0.5)
    least = max(ENOUGH, (rows - everyone.sum()) / 2)  # or the hidden cells could outvote it
    if usual is None or everyone.reshape(len(Kind), -1)[usual].sum() < least:
        return Poll(-np.inf, None)
    by_kind = np.bincount(cells["kind"], minlength=len(Kind))
    # It takes two votes in three, since a column may be a mix of kinds everywhere.
    polls = [
        Poll(by_kind[kind] / 2 - by_kind[usual], _other_kind(kind, usual))
        for kind in _KIND_NAMES
        if kind != usual
    ]
    powers, counts = _by_magnitude(everyone)
    if usual != Kind.NUMBER or counts.sum() < least:
        return max(polls)

    sizes = abs(cells["value"][cells["kind"] == Kind.NUMBER])
    sizes = sizes[sizes > _ZERO]
    own_powers = np.log2(sizes)
    gaps = own_powers - _quantile(powers, counts, 0.5)
    far = _FAR - 1  # the party's own cells have drawn the median towards them
    sides = [("larger", gaps >= far, 1.0)]
    if not _has_both_signs(everyone):
        sides.append(("smaller", gaps <= -far, 1.0))
    # Between two units of about equal weight the median is near neither. A column may have small
    # and large numbers everywhere, so this takes four votes in five.
    low, high = _quantile(powers, counts, 0.25), _quantile(powers, counts, 0.75)
    middle = (low + high) / 2
    if high - low >= _FAR and abs(counts[powers > middle].sum() / counts.sum() - 0.5) < _FEW:
        sides.append(("larger", own_powers > middle, 1 / 4))
    for side, is_far, weight in sides:
        majority = weight * is_far.sum() - (~is_far).sum()
        _, repeats = np.unique(sizes[is_far], return_counts=True)
        variety = np.minimum(repeats, threshold / _VARIED).sum()
        polls.append(Poll(min(majority, variety), _other_unit(side)))
    return max(polls)


def lost_zeros(cells: np.ndarray, column: Column) -> tuple[str, str] | None:
    """One of a party's codes, such as `742`, that is agreed on as another's `0742`; and that."""
    hashes, counts = np.unique(cells["value"][cells["kind"] == Kind.TEXT], return_counts=True)
    numbers = short_numbers(hashes)
    # The schema has only the hashes' leading bits, which any code may match.
    chance = len(column.text_levels) / 2 ** (32 - column.shift)
    for width in range(2, SHORT_DIGITS + 2):
        short = (numbers >= 0) & (numbers < 10 ** (width - 1))
        words = [str(number) for number in numbers[short]]
        padded = hash_words([word.zfill(width) for word in words]).astype(np.float64)
        if np.isin(padded, hashes).any():  # the party itself tells the two apart
            continue
        known = column.level(cells_of(padded, Kind.TEXT)) >= 0
        are_most = 2 * counts[short][known].sum() > counts[short].sum()
        if are_most and bdtrc(known.sum() - 1, len(known), chance) < _BY_CHANCE:
            word = words[np.argmax(counts[short] * known)]
            return word, word.zfill(width)
    return None


def _stands_apart(
    own: np.ndarray, others: np.ndarray, here: np.ndarray, there: np.ndarray, parties: int
) -> bool:
    """Whether a party is alone in the buckets `here`, or in a minority that avoids those `there`.

    All four are (buckets,). The others' counts `here` tell how many parties are like this one.
    """
    if others[here].sum() <= _FEW * others.sum():
        return True
    alike = round((own + others)[here].sum() / max(own[here].sum(), 1))
    return bool(alike <= parties / 2 and own[there].sum() <= _FEW * own.sum())


def _other_kind(own: Kind, others: Kind) -> str:
    return f"holds {_KIND_NAMES[own]} where the others have {_KIND_NAMES[others]}"


def _other_unit(side: str) -> str:
    return f"holds far {side} numbers than the others' (another unit?)"


def _comparable(cells: np.ndarray, agreed: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The cells and the histogram, without zeros if they are its only numbers.

    They may be the country `NO`, at a site that has no other.
    """
    counts = np.zeros(len(Kind) * _KIND_BUCKETS)
    counts[agreed["buckets"]] = agreed["counts"]
    if _by_magnitude(counts)[1].any():
        return cells, counts
    counts[_NUMBER_BUCKETS] = 0
    return cells[(cells["kind"] != Kind.NUMBER) | (cells["value"] != 0)], counts


def _usual_kind(histogram: np.ndarray, share: float) -> Kind | None:
    """The kind that more than `share` of the filled cells have."""
    counts = histogram.reshape(len(Kind), -1).sum(axis=1)
    counts[Kind.BLANK] = 0
    kind = Kind(counts.argmax())
    return kind if counts[kind] > max(ENOUGH, share * counts.sum()) else None


def _has_both_signs(histogram: np.ndarray) -> bool:
    """Among numbers of both signs, some party lies near 0 by chance."""
    counts = histogram[_NUMBER_BUCKETS]
    negative = counts[values_of(_NUMBER_BUCKETS << FINE_BITS) < -_ZERO].sum()
    return bool(0.1 * counts.sum() < negative < 0.9 * counts.sum())


def _by_magnitude(histogram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ascending log2 of the buckets of numbers other than 0, and the count of each."""
    sizes = abs(values_of(_NUMBER_BUCKETS << FINE_BITS))
    order = np.argsort(sizes)
    order = order[sizes[order] > _ZERO]
    return np.log2(sizes[order]), histogram[_NUMBER_BUCKETS[order]]


def _quantile(values: np.ndarray, counts: np.ndarray, share: float) -> float:
    values, counts = values[counts > 0], counts[counts > 0]
    return float(np.interp(share * counts.sum(), np.cumsum(counts) - counts / 2, values))
