"""The graph's reading of strings, against Python's own."""

import unicodedata
import zlib
from functools import cache

import numpy as np
import onnxruntime

from fl_app.data.codes import word_of
from fl_app.export.characters import words
from fl_app.export.graph import Graph

# Plain and accented letters, marks that combine, jamo, and characters that fold to several or none.
BLOCKS = [
    (0x20, 0x7F), (0x20, 0x21), (0x2E, 0x2F), (0, 0x20), (0x80, 0x250), (0x300, 0x400),
    (0x5B0, 0x680), (0x900, 0xA00), (0xB80, 0xE00), (0xF40, 0xF90), (0x1100, 0x1200),
    (0x1E00, 0x2200), (0x3040, 0x3100), (0xAC00, 0xAC40), (0xFB00, 0x10000), (0x1D400, 0x1D440),
    (0x1F600, 0x1F640), (0x20000, 0x20010),
]  # fmt: skip


@cache
def session():
    graph = Graph()
    found = words(graph.input("text", object, ""), word_of)
    model = graph.model({"checksum": (found.checksums, ()), "unsure": (found.unsure, ())})
    return onnxruntime.InferenceSession(model.SerializeToString())


def flagged(texts):
    checksums, unsure = session().run(None, {"text": np.array(texts, object)})
    expected = np.array([zlib.crc32(word_of(text).encode()) for text in texts])
    assert not [
        text for text, wrong in zip(texts, ~unsure & (checksums != expected), strict=True) if wrong
    ]
    return unsure


def test_any_string_has_pythons_checksum_or_is_flagged():
    rng, texts = np.random.default_rng(0), []
    for _ in range(20_000):
        blocks = rng.choice(BLOCKS, 2)[rng.integers(2, size=rng.integers(7))]
        texts.append("".join(chr(rng.integers(*block)) for block in blocks))
    assert flagged(texts).mean() < 0.5


def test_every_pair_that_composes_is_flagged():
    composed = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    apart = {unicodedata.normalize("NFD", character) for character in composed} - set(composed)
    apart = [text for text in apart if unicodedata.normalize("NFC", text) != text]
    assert len(apart) > 12_000 and flagged(apart).all()


def test_ordinary_writing_is_not_flagged():
    texts = [
        *("", " ", "  Grüße  aus KÖLN. ", "İstanbul ΟΔΟΣ", "Tiếng Việt", "ｶｰﾄﾞ", "한국어", "ﬁ ™ …"),
        *("हिन्दी में ख़रीद", "தமிழ் கொடு", "น้ำแข็ง", "مَرْحَبًا", "👍🏽❤️", "x" * 254),
    ]
    assert not flagged([unicodedata.normalize("NFKC", text) for text in texts]).any()
    assert flagged(["x" * 255, "Ko\u0308ln", "a\0b"]).all()
