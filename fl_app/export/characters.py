"""Strings in a graph: their characters after folding, and the checksums of their words.

ONNX cannot apply NFKC. So each character is folded by itself, from a table, which gives the same
unless neighbours would combine or change places. Such a string is flagged.
"""

import unicodedata
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fl_app.export.graph import RUNTIME, Value

# Gives the numbers that stand for a character, none of them 0, or None if it cannot.
Folding = Callable[[str], Sequence[int] | None]

MAX_WORD_BYTES = 254  # `_xor_by_word` adds up to 255 values in each byte

_PADDING = "<padding>"
# Two planes, which hold all but rare ideographs, and the tags of flags.
_CODE_POINTS = (range(1, 0xD800), range(0xE000, 0x20000), range(0xE0000, 0xE01F0))
_ACCENTS = range(0x300, 0x370)
_HANGUL_VOWELS_AND_FINALS = (*range(0x1161, 0x1176), *range(0x11A8, 0x11C3))
_HANGUL_OPEN_ENDED = (*range(0x1100, 0x1113), *range(0xAC00, 0xD7A4, 28))
_STARTER = 256  # above every combining class
_SPACE, _DOT = ord(" "), ord(".")
_START = 0xFF  # of a word; no byte of UTF-8


def characters(strings: Value, fold: Folding, bits: int) -> tuple[Value, Value]:
    """The folded characters of (S,) strings that each begin with a space, and (S,) flags.

    The characters are (S, width) numbers of so many `bits`, with zeros anywhere between them.
    """
    graph = strings.graph
    tokens = strings.apply(
        "Tokenizer", domain=RUNTIME, mark=0, mincharnum=1, pad_value=_PADDING, separators=[""]
    )
    table, endings, beginnings = _tables(fold, bits)
    packed = tokens.lookup(table, default=0)
    places = 1 << bits * np.arange(63 // bits)
    units = (packed.with_axis() // places & (1 << bits) - 1).reshape(0, -1)

    def may_differ() -> Value:
        before = tokens[:-1].lookup(endings, default=0)
        is_unknown = packed[1:].equals(0) & tokens[1:].lookup(_dropped(fold, bits), 0).equals(0)
        return (is_unknown | (before > tokens[1:].lookup(beginnings, default=_STARTER))).any()

    beyond_ascii = ~strings.matches(r"[\x01-\x7f]*")
    return units, graph.when(beyond_ascii.any(), may_differ, beyond_ascii)


class Words(NamedTuple):
    """S strings, folded, with single spaces between words and without a final dot."""

    checksums: Value  # (S,) int64: the CRC-32 of each in UTF-8
    lengths: Value  # (S,) bytes
    unsure: Value  # (S,)


def words(strings: Value, fold: Callable[[str], str]) -> Words:
    """Of (S,) strings. `fold` must collapse white space."""
    graph = strings.graph
    units, unsure = characters(graph.value(" ", object) + strings, _in_utf8(fold), bits=8)
    data = units.padded(1, 0, _START).reshape(-1).padded(0, 1, _START)
    data = data.compress(data > 0)
    # Each byte is judged together with its neighbour.
    pairs = data * 256 + data[1:].padded(0, 1, 0)
    data = data.compress(_is_none_of(pairs, (_SPACE, _SPACE), (_SPACE, _START)))
    pairs = data * 256 + data[1:].padded(0, 1, 0)
    earlier_pairs = pairs[:-1].padded(1, 0, 0)
    data = data.compress(
        _is_none_of(pairs, (_DOT, _START)) & _is_none_of(earlier_pairs, (_START, _SPACE))
    )

    # A CRC is the XOR of one term for each byte, which depends on how many bytes follow it.
    is_start = data.equals(_START)
    starts = is_start.nonzero()
    data = data[:-1]
    next_starts = starts.take(is_start[:-1].astype(np.int64).cumsum())
    following = (next_starts - data.positions() - 1).apply("Min", MAX_WORD_BYTES)
    terms = graph.value(_crc_terms()).take(following * 256 + data).astype(np.int64)
    lengths = starts[1:] - starts[:-1] - 1
    return Words(_xor_by_word(terms, starts), lengths, unsure | (lengths > MAX_WORD_BYTES))


def mixed(state: Value) -> Value:
    """`randomness.mix` of one uint64 tensor."""
    state = state + 0x9E3779B97F4A7C15
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return state ^ state >> 31


def character_class(members: Callable[[str], bool]) -> str:
    """The characters for which a function holds, as a class of a regular expression."""
    escaped = [rf"\x{{{ord(character):x}}}" for character in _alphabet() if members(character)]
    return f"[{''.join(escaped)}]"


def _is_none_of(pairs: Value, *unwanted: tuple[int, int]) -> Value:
    return pairs.lookup({first * 256 + second: 0 for first, second in unwanted}, 1).astype(bool)


def _xor_by_word(terms: Value, starts: Value) -> Value:
    """ONNX cannot reduce by XOR, so this sums bits that lie a byte apart, and keeps the parity."""
    masks = 0x01010101 << np.arange(8)[:, None]
    running = (terms & masks).cumsum().padded(1, 0, 0).take(starts)
    return ((running[1:] - running[:-1]) & masks).apply("Transpose").sum()


@cache
def _crc_terms() -> np.ndarray:
    """By following bytes * 256 + byte. `_START` adds the CRC of as many zeros as follow."""
    terms = np.empty((MAX_WORD_BYTES + 1, 256), np.uint32)
    for following in range(MAX_WORD_BYTES + 1):
        zeros = bytes(following)
        of_zero = zlib.crc32(b"\0" + zeros)
        terms[following] = [zlib.crc32(bytes([byte]) + zeros) ^ of_zero for byte in range(256)]
        terms[following, _START] = zlib.crc32(zeros)
    return terms.ravel()


@cache
def _in_utf8(fold: Callable[[str], str]) -> Folding:
    # Between digits, since `fold` may treat the ends of a word in its own way.
    return lambda character: fold(f"0{character}0")[1:-1].encode()


@cache
def _alphabet() -> list[str]:
    return [chr(code) for codes in _CODE_POINTS for code in codes]


@cache
def _dropped(fold: Folding, bits: int) -> dict[str, int]:
    """The tokens that rightly leave no character."""
    table, _, _ = _tables(fold, bits)
    return {token: 1 for token, packed in table.items() if not packed}


@cache
def _tables(fold: Folding, bits: int) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
    """For each character its packed numbers, and ranks for its ending and its beginning.

    NFKC leaves two neighbours alone if the first one's ending is not above the second's beginning.
    """
    firsts, seconds = _composing_characters()
    table, endings, beginnings = {_PADDING: 0}, {}, {}
    for character in _alphabet():
        units = fold(character)
        if units is None or len(units) > 63 // bits:
            continue
        table[character] = sum(unit << bits * place for place, unit in enumerate(units))
        normal = unicodedata.normalize("NFKC", character)
        first, last = normal[0], normal[-1]
        if not units:  # it hides its neighbours from each other
            endings[character] = _STARTER - 1
        elif unicodedata.combining(last) or last in firsts:
            endings[character] = unicodedata.combining(last) or 1
        if ord(first) in _ACCENTS:  # they combine with too many letters to list
            beginnings[character] = -1
        elif first in seconds or unicodedata.combining(first):
            beginnings[character] = 0 if first in seconds else unicodedata.combining(first)
    return table, endings, beginnings


@cache
def _composing_characters() -> tuple[set[str], set[str]]:
    """The first and the second characters of the pairs that NFKC joins, accents apart."""
    firsts = set(map(chr, _HANGUL_OPEN_ENDED))
    seconds = set(map(chr, _HANGUL_VOWELS_AND_FINALS))
    for character in _alphabet():
        parts = unicodedata.decomposition(character).split()
        if len(parts) != 2 or "<" in parts[0] or int(parts[1], 16) in _ACCENTS:
            continue
        first, second = (chr(int(part, 16)) for part in parts)
        if unicodedata.normalize("NFC", first + second) == character:
            firsts.add(first)
            seconds.add(second)
    return firsts, seconds
