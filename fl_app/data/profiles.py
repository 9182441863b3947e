"""A column in a few coarse words, by which parties notice that one has cents and another euros."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from fl_app.config.fields import Frozen
from fl_app.data.cells import Kind
from fl_app.data.codes import ANSWER_HASHES, IS_YES, digit_codes, padded_width
from fl_app.data.columns import column_key
from fl_app.errors import UserError

_MIN_CELLS = 30
_MIN_DIFFERENT_NUMBERS = 10  # fewer may be codes of the party's own
_CLEAR_MAJORITY = 0.9
_OTHER_UNIT = 3  # half powers of ten, so about 30 times

Holds = Literal["numbers", "dates", "text"]
_HOLDS: dict[Kind, Holds] = {Kind.NUMBER: "numbers", Kind.DATE: "dates", Kind.TEXT: "text"}
_Size = Annotated[int, Field(ge=-700, le=700)]


class Profile(Frozen):
    """What one party's column is like. None and 0 say nothing, and so differ from nothing."""

    holds: Holds | None = None
    # The first and the ninth decile of its numbers' sizes, in half powers of ten: 3 is about 30.
    sizes: tuple[_Size, _Size] | None = None
    # Of nine in ten of its numbers other than 0. Only an amount and a label have one, since other
    # columns, such as longitudes, may well differ in it.
    sign: Literal["negative", "positive"] | None = None
    digits: int = 0  # of its longest code, if its codes are digits
    padded: bool = False  # whether zeros fill them all up to that length
    ragged: bool = False  # whether some are shorter, and none begins with a zero


Profiles = dict[str, Profile]  # by `column_key`


def profile_of(
    cells: np.ndarray, spelled: pd.Series | None = None, signed: bool = False
) -> Profile:
    """From (N,) cells. `spelled` is their text, if the column holds codes."""
    cells = cells[cells["kind"] != Kind.BLANK]
    if len(cells) <= _MIN_CELLS or _are_answers(cells):
        return Profile()
    counts = np.bincount(cells["kind"])
    holds = (
        _HOLDS[Kind(int(counts.argmax()))] if counts.max() > _CLEAR_MAJORITY * len(cells) else None
    )
    numbers = cells["value"][cells["kind"] == Kind.NUMBER]
    are_varied = len(numbers) > _MIN_CELLS and len(np.unique(numbers)) >= _MIN_DIFFERENT_NUMBERS
    profile = Profile(holds=holds, sizes=sizes_of(numbers) if are_varied else None)
    if signed and are_varied:
        profile = _with_sign(profile, numbers[numbers != 0])
    return profile if spelled is None else _with_digits(profile, digit_codes(spelled))


def sizes_of(numbers: np.ndarray) -> tuple[int, int]:
    """`Profile.sizes` of (N,) numbers, not all of which are 0."""
    deciles = np.quantile(abs(numbers[numbers != 0]), [0.1, 0.9])
    low, high = np.rint(2 * np.log10(deciles)).astype(int).tolist()
    return low, high


def difference(own: Profile, other: Profile, whose: str = "the others") -> str | None:
    """How a column differs grossly from another party's, as the end of a sentence."""
    if own.holds and other.holds and own.holds != other.holds:
        return f"holds {own.holds} where {whose} have {other.holds}"
    if own.sizes and other.sizes:
        low, high = own.sizes[0] - other.sizes[0], own.sizes[1] - other.sizes[1]
        # A column may have small and large numbers everywhere, so both ends must have moved.
        if min(low, high) >= _OTHER_UNIT:
            return f"holds far larger numbers than {whose} (another unit?)"
        if max(low, high) <= -_OTHER_UNIT:
            return f"holds far smaller numbers than {whose} (another unit?)"
    if own.sign and other.sign and own.sign != other.sign:
        return f"holds {own.sign} numbers where {whose} have {other.sign} ones"
    has_short_codes = 0 < own.digits < other.digits or (own.ragged and own.digits == other.digits)
    if other.padded and has_short_codes and not own.padded:
        return f"lacks the leading zeros that {whose} have"
    return None


def check_profiles(
    parties: Mapping[str, Profiles], names: Collection[str], rows: Mapping[str, int]
) -> None:
    """Refuse the party whose column differs from most others'.

    If the sides are even, the one with fewer `rows` is named, as far as these are known.
    """
    for name in names:
        key = column_key(name)
        column = {party: own[key] for party, own in parties.items() if key in own}
        if len(set(column.values())) > 1:
            _check_column(name, column, rows)


def check_unchanged(party: str, own: Profiles, earlier: Profiles, names: Collection[str]) -> None:
    """Refuse a party whose column differs from what it was in earlier rows."""
    for name in names:
        key = column_key(name)
        if key in own and key in earlier:
            _refuse(name, party, difference(own[key], earlier[key], "the earlier rows"))


def _check_column(name: str, column: Mapping[str, Profile], rows: Mapping[str, int]) -> None:
    parties_with = Counter(column.values())
    allies = {
        own: sum(count for other, count in parties_with.items() if _are_alike(own, other))
        for own in parties_with
    }

    def support(party: str) -> tuple[int, int, bool, int]:
        """How usual its column is. Other things being equal, text, minus and cents are odd."""
        own = column[party]
        is_plain = own.holds != "text" and own.sign != "negative"
        return allies[own], rows.get(party, 0), is_plain, -sum(own.sizes or ())

    ranked = sorted(column, key=support)
    # Each trait is held against the most usual party that shows it.
    for trait in ("holds", "sizes", "sign", "padded"):
        showing = [party for party in ranked if getattr(column[party], trait)]
        if not showing:
            continue
        for party in ranked:
            _refuse(name, party, difference(column[party], column[showing[-1]]))


def _are_alike(own: Profile, other: Profile) -> bool:
    return not (difference(own, other) or difference(other, own))


def _refuse(name: str, party: str, how: str | None) -> None:
    if not how:
        return
    # Postcodes are numbers at a site where none begins with 0, and accepting that would not help.
    codes = f' give the run "data.categories={name}" if it holds codes,' if "text" in how else ""
    raise UserError(
        f'The column "{name}" of {party} {how}; correct it,{codes} or accept the difference '
        f'with "data.accept={name}".'
    )


def _are_answers(cells: np.ndarray) -> bool:
    """Whether they are yes and no as words, or only zeros, which the country `NO` also gives.

    Parties may spell such a column differently. It may hold one other word, such as `unknown`.
    """
    is_text = cells["kind"] == Kind.TEXT
    numbers, words = cells["value"][~is_text], np.unique(cells["value"][is_text])
    if not len(words):
        return not numbers.any()
    if not np.isin(numbers, [0, 1]).all():
        return False
    answers = {*numbers.astype(bool).tolist(), *IS_YES[np.isin(ANSWER_HASHES, words)].tolist()}
    other_words = np.count_nonzero(~np.isin(words, ANSWER_HASHES))
    return other_words == 0 or (other_words == 1 and len(answers) == 2)


def _with_sign(profile: Profile, numbers: np.ndarray) -> Profile:
    positive = np.mean(numbers > 0)
    if max(positive, 1 - positive) <= _CLEAR_MAJORITY:
        return profile
    return profile.but(sign="positive" if positive > 0.5 else "negative")


def _with_digits(profile: Profile, codes: pd.Series) -> Profile:
    lengths = codes.str.len()
    width = padded_width(codes)
    if width:
        return profile.but(digits=width, padded=True)
    # A party that has both `01` and `1` tells the two apart.
    if codes.empty or (codes.str.startswith("0") & (lengths > 1)).any():
        return profile
    return profile.but(digits=int(lengths.max()), ragged=lengths.nunique() > 1)
