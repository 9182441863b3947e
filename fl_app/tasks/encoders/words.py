"""Texts as hashed words."""

import unicodedata
from itertools import accumulate, pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import regex

from fl_app.randomness import hash_texts

WORD_BYTES = 4
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"""(?V1x)
      (?<url> (?:https?://|www\.)\S+
            | [\w-]{{1,63}}(?:\.[\w-]{{1,63}}){{0,3}}\.(?:com|net|org|biz|info|co\.\w\w)\b\S* )
    | (?<email> [\w.+-]{{1,64}}@[\w-]+\.\S+ )
    | (?<amount> \p{{Sc}}\d[\d.,]* | \d[\d.,]{{0,20}}\p{{Sc}} )
    | (?<number> \d{{3,}} )
    | \d+
    | [{_UNSPACED}]\p{{M}}*  # scripts without spaces go character by character
    | [[\p{{L}}\p{{M}}]--[{_UNSPACED}]]+
    | [^\s.,'’"]
    """
)


def words(text: str) -> list[str]:
    """Lower-case words and signs. Links, amounts and long numbers keep only their shape."""
    found = _WORD.finditer(unicodedata.normalize("NFKC", text).casefold())
    return [
        f"<{min(len(match[0]), 12)} digits>"
        if match.lastgroup == "number"
        else f"<{match.lastgroup}>"
        if match.lastgroup
        else match[0]
        for match in found
    ]


def hash_words(found: list[str]) -> np.ndarray:
    """A uint32 per word, never 0."""
    return np.maximum(hash_texts(found).astype(np.uint32), 1)


def hashed_texts(texts: pd.Series, max_words: int) -> np.ndarray:
    """For each text, the hashes of its first words as `bytes`, so that none needs padding."""
    # Only distinct runs between spaces meet the regular expression, and they repeat a lot.
    array = pa.chunked_array([pa.array(texts.fillna(""), pa.large_string())]).combine_chunks()
    runs = pc.list_slice(pc.utf8_split_whitespace(array), 0, max_words + 1)
    encoded = pc.list_flatten(runs).dictionary_encode()
    split = [words(run)[:max_words] for run in encoded.dictionary.to_pylist()]
    hashes = hash_words([word for run in split for word in run]).tobytes()
    ends = accumulate((WORD_BYTES * len(run) for run in split), initial=0)
    pieces = pa.array([hashes[start:end] for start, end in pairwise(ends)], pa.large_binary())
    by_text = pa.LargeListArray.from_arrays(runs.offsets, pieces.take(encoded.indices))
    joined = pc.binary_join(by_text, pa.scalar(b"", pa.large_binary()))
    return pc.binary_slice(joined, 0, WORD_BYTES * max_words).to_numpy(zero_copy_only=False)


def lengths(hashed: np.ndarray) -> np.ndarray:
    return np.fromiter(map(len, hashed), np.int64, len(hashed)) // WORD_BYTES


def padded(hashed: np.ndarray, length: int) -> np.ndarray:
    """(N, length) hashes, cut or filled up with 0 on the right."""
    return hashed.astype(f"S{WORD_BYTES * length}").view(np.uint32).reshape(-1, length)
