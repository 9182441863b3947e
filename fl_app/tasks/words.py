"""Texts as hashed words."""

import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import regex

from fl_app.randomness import hash_texts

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
    """The first words of each text, (N, max_words), padded with 0 on the right."""
    # Only distinct runs between spaces meet the regular expression, and they repeat a lot.
    array = pa.chunked_array([pa.array(texts.fillna(""), pa.large_string())]).combine_chunks()
    runs = pc.list_slice(pc.utf8_split_whitespace(array), 0, max_words + 1)
    encoded = pc.list_flatten(runs).dictionary_encode()
    split = [words(run)[:max_words] for run in encoded.dictionary.to_pylist()]
    hashes = hash_words([word for run in split for word in run])
    sizes = np.array([len(run) for run in split], np.int64)

    run = encoded.indices.to_numpy()
    owner = np.repeat(pc.list_parent_indices(runs).to_numpy(), sizes[run])
    word = np.repeat((np.cumsum(sizes) - sizes)[run], sizes[run]) + _count_within(sizes[run])
    place = _count_within(np.bincount(owner, minlength=len(texts)))
    matrix = np.zeros((len(texts), max_words), np.uint32)
    kept = place < max_words
    matrix[owner[kept], place[kept]] = hashes[word[kept]]
    return matrix


def _count_within(sizes: np.ndarray) -> np.ndarray:
    """0 1 2 0 1 for the sizes 3 and 2."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
