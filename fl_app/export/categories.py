"""The strings of a table's columns as the codes of `column_cells.codes`, in a graph."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fl_app.config.column_contract import Contract, Known
from fl_app.data.blanks import BLANK_MARKER, MARKER_WORDS, SHEET_ERRORS
from fl_app.data.cells import CELL, MIN_HASH_BITS, Kind, read_texts
from fl_app.data.codes import hash_words, with_zeros, word_of
from fl_app.data.labels import TRUTH, YES_OR_NO
from fl_app.export.characters import character_class, mixed, words
from fl_app.export.graph import Value, as_columns
from fl_app.tasks.encoders.column_cells import codes

BLANK = int(codes(np.zeros(1, CELL))[0])
TEXT = Kind.TEXT << 32  # plus the word's hash
# The graph keeps a number's value elsewhere. Its code only tells 0 and 1 from the others.
ZERO, ONE, OTHER_NUMBER = ((Kind.NUMBER << 32) + place for place in range(3))

_CODE_BITS = 34
_PRINTED_NUMBER = r" *-?(0|[1-9]\d{0,14})(\.\d*[1-9]|\.0)?\.? *"  # as in `codes.hash_words`
_PLAIN_NUMBER = r" *-?(0|[1-9]\d{0,14})(\.\d{1,30})?([eE][-+]?\d\d?)? *"
# If such a category is unknown, `codes.other_spellings` may find a known one behind it.
_MAY_BE_RESPELLED = r"(?s)\PL*|.*['’＇].*"
_MAY_BE_BLANK = r"(?s)[^\pL\pN]*|.*0000-00-00.*"  # the markers that cannot be listed
_LISTED_NUMBERS = 10_000  # in a column of numeric codes, the graph knows what becomes of these
_NOT_LISTED, _REFUSED = -1, -2
# Of a column that only the shared part of a blend uses, every word is taken as it stands.
_EVERY_WORD = Known(frozenset([0]), bits=0)


class MixedCells(NamedTuple):
    """Columns that hold both numbers and words."""

    numbers: Value  # (N, columns) float64, NaN for other cells
    codes: Value  # (N, columns)


def category_codes(
    strings: Value, contracts: Sequence[Contract], numeric: Collection[str]
) -> Value:
    """(N, columns), from the strings of columns of codes, end to end.

    `numeric` has the keys of the columns whose codes may be numbers.
    """
    graph, width = strings.graph, len(contracts)
    plain, unsure = _word_codes(strings, numbers_by_value=True)
    plain = as_columns(plain, width)

    listed = [_listed_words(contract, contract.key in numeric) for contract in contracts]
    replaced = lookup_by_column(plain, listed, default=_NOT_LISTED)
    is_listed = replaced > _NOT_LISTED
    graph.flag(replaced.equals(_REFUSED))
    graph.flag(as_columns(unsure | strings.matches(_unusual_number()), width))
    respelled = as_columns(strings.matches(_MAY_BE_RESPELLED), width)
    respelled = respelled & list(map(_tries_other_spellings, contracts))
    respelled = respelled | as_columns(strings.matches(_MAY_BE_BLANK), width)
    graph.flag(respelled & ~(is_listed | _is_known(plain, contracts)))
    for length in {contract.width for contract in contracts} - {0, 1}:
        is_short = as_columns(strings.matches(rf" *\d{{1,{length - 1}}}\.? *"), width)
        graph.flag(is_short & ~is_listed & [contract.width == length for contract in contracts])
    return is_listed.where(replaced, plain)


def mixed_cells(strings: Value, contracts: Sequence[Contract]) -> MixedCells:
    """From the strings of columns of numbers or dates that also have words, end to end."""
    graph, width = strings.graph, len(contracts)
    hashed, unsure = _word_codes(strings, numbers_by_value=False)
    is_plain = strings.matches(_PLAIN_NUMBER)
    is_marker = strings.matches(rf"(?i)\s*(?:{BLANK_MARKER.pattern})\s*")
    # Any other digit may be part of an amount, a date or a time of day.
    graph.flag(
        as_columns(unsure | strings.matches(r"(?s).*\pN.*") & ~(is_plain | is_marker), width)
    )
    graph.flag(as_columns(strings.matches(_unusual_number()), width))
    may_be_thousands = as_columns(strings.matches(r" *-?[1-9]\d{0,2}\.\d{3} *"), width)
    graph.flag(may_be_thousands & [contract.decimal == "," for contract in contracts])

    word = as_columns(hashed, width)
    numbers = as_columns(is_plain.where(strings, "nan").astype(np.float64), width)
    truths = {TEXT | int(hash_words([name])[0]): truth for name, truth in TRUTH.items()}
    truth = word.lookup(truths, default=-1)
    reads_truth = (truth > -1) & [contract.kind in (None, "flag") for contract in contracts]
    numbers = (reads_truth & numbers.is_nan()).where(truth.astype(np.float64), numbers)

    is_marker = as_columns(is_marker, width)
    is_blank = is_marker & [contract.blanks for contract in contracts]
    # Where markers are words, the checksum does not tell `.` from an empty cell.
    graph.flag(is_marker & word.equals(BLANK) & ~is_blank)
    word = is_blank.where(BLANK, word)
    is_word = numbers.is_nan()
    graph.flag(is_word & _is_misfit(word, contracts))
    number = numbers.equals(1).where(ONE, graph.value(OTHER_NUMBER, np.int64))
    return MixedCells(numbers, is_word.where(word, numbers.equals(0).where(ZERO, number)))


def lookup_by_column(codes: Value, tables: Sequence[Mapping[int, int]], default: int) -> Value:
    """(N, columns): what each column's own table has for its codes."""
    offsets = [place << _CODE_BITS for place in range(len(tables))]
    joined = {
        offset + code: entry
        for offset, table in zip(offsets, tables, strict=True)
        for code, entry in table.items()
    }
    return (codes + offsets).lookup(joined, default)


def level_numbers(codes: Value, levels: Sequence[Sequence[int]], shifts: Sequence[int]) -> Value:
    """(N, columns): where `code >> shift` stands among its column's levels, from 1, or else 0."""
    tables = [{level: number for number, level in enumerate(own, start=1)} for own in levels]
    return lookup_by_column(codes // [1 << shift for shift in shifts], tables, default=0)


def _word_codes(strings: Value, numbers_by_value: bool) -> tuple[Value, Value]:
    """(S,) the codes of (S,) strings, each a blank or a word, and (S,) flags."""
    checksums, lengths, unsure = words(strings, word_of)
    state = checksums
    if numbers_by_value:
        is_number = strings.matches(_PRINTED_NUMBER)

        def with_numbers() -> Value:
            numbers = is_number.where(strings, "0").astype(np.float64)
            return is_number.where(_float_bits(numbers), checksums)

        state = strings.graph.when(is_number.any(), with_numbers, checksums)
    hashes = (mixed(state.astype(np.uint64)) >> 32).astype(np.int64)
    return lengths.equals(0).where(BLANK, hashes + TEXT), unsure


def _float_bits(numbers: Value) -> Value:
    """The bits of finite float64 numbers as int64, and 0 for either zero."""
    two = numbers.graph.value(2.0)
    is_zero = numbers.equals(0)
    size = is_zero.where(1, numbers.apply("Abs"))
    nearest = (size.apply("Log") / np.log(2)).apply("Round")
    exponent = (size < two.apply("Pow", nearest)).where(nearest - 1, nearest)
    mantissa = (size / two.apply("Pow", exponent - 52)).astype(np.int64)
    bits = (exponent.astype(np.int64) + 1022) * 2**52 + mantissa  # whose leading 1 carries over
    return is_zero.where(0, (numbers < 0).where(bits | -(2**63), bits))


def _listed_words(contract: Contract, is_numeric: bool) -> dict[int, int]:
    """What the reader makes of the words that have rules of their own, by their plain codes."""
    texts = [*MARKER_WORDS, *YES_OR_NO]
    if is_numeric or contract.width:
        numbers = list(map(str, range(_LISTED_NUMBERS)))
        texts += dict.fromkeys(numbers + [with_zeros(text, contract.width) for text in numbers])
    texts = [text for text in texts if word_of(text)]
    cells = read_texts(texts, contract)[["kind", "value"]].astype(CELL)
    listed = dict(zip(_codes_of(texts), codes(cells).tolist(), strict=True))
    unknown_errors = [code for code in _codes_of(SHEET_ERRORS) if not _knows(contract, code)]
    return listed | dict.fromkeys(unknown_errors, _REFUSED) | {BLANK: BLANK}


def _is_misfit(word: Value, contracts: Sequence[Contract]) -> Value:
    """(N, columns): the words for which `predict` gives no score."""
    usual = [dict.fromkeys([BLANK, *_codes_of(contract.words)], 1) for contract in contracts]
    is_usual = lookup_by_column(word, usual, default=0) > 0
    is_error = word.lookup(dict.fromkeys(_codes_of(SHEET_ERRORS), 1), default=0) > 0
    expects_no_word = is_error | [contract.kind is not None for contract in contracts]
    return expects_no_word & ~(is_usual | _is_known(word, contracts))


def _is_known(code: Value, contracts: Sequence[Contract]) -> Value:
    """(N, columns), by each contract's `known`."""
    known = [contract.known or _EVERY_WORD for contract in contracts]
    shifts = [32 - one.bits for one in known]
    levels = [
        [(TEXT >> shift) + level for level in one.levels]
        for one, shift in zip(known, shifts, strict=True)
    ]
    return level_numbers(code, levels, shifts) > 0


def _tries_other_spellings(contract: Contract) -> bool:
    known = contract.known
    return bool(known and known.levels and known.bits >= MIN_HASH_BITS)


def _knows(contract: Contract, code: int) -> bool:
    return (contract.known or _EVERY_WORD).has(code - TEXT)


def _codes_of(texts: Iterable[str]) -> list[int]:
    return [TEXT | code for code in hash_words([word_of(text) for text in texts]).tolist()]


@cache
def _unusual_number() -> str:
    """A number with a decimal comma or, like a blank, in other characters than plain ASCII."""

    def is_unusual(character: str) -> bool:
        folded = word_of(f"0{character}0")
        return not " " <= character <= "~" and not folded.strip("0123456789.,- ")

    unusual = character_class(is_unusual)
    return rf" *-?\d+,\d+\.? *|[\d.,\- ]*{unusual}(?:[\d.,\- ]|{unusual})*"
