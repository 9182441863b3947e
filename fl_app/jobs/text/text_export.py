"""The export of a text model: the n-grams of `hashing` and `ngrams`, as a graph."""

from functools import lru_cache

import numpy as np
import pandas as pd

from fl_app.data.blanks import SHEET_ERRORS
from fl_app.export.characters import Folding, character_class, characters
from fl_app.export.graph import Graph, NotExportable, Value, concatenate
from fl_app.export.module_graphs import Features, SparseRows
from fl_app.export.table_features import table_features
from fl_app.export.table_inputs import read_cells
from fl_app.export.task_export import Feed, TaskExport, fed_cells, fed_strings
from fl_app.inference.saved_model import Model
from fl_app.inference.scorer import Batch, Scorer
from fl_app.jobs.text import hashing
from fl_app.jobs.text.disguises import Undisguiser
from fl_app.jobs.text.ngrams import Vocabulary
from fl_app.jobs.text.text_and_columns import TABLE, TextAndColumns, column_scale
from fl_app.jobs.text.vocabulary import fold

_BITS = 21  # of a character: its code, and then whether it joins a word
_LOW_32 = 2**32 - 1
_FACTOR = int(hashing.FACTOR)
_WORDS = [
    "the",
    "a",
    "to",
    "you",
    "your",
    "I",
    "is",
    "are",
    "in",
    "on",
    "for",
    "and",
    "not",
    "this",
    "that",
    "we",
    "call",
    "now",
    "free",
    "win",
    "prize",
    "offer",
    "click",
    "account",
    "bank",
    "card",
    "order",
    "good",
    "bad",
    "thanks",
    "please",
    "sorry",
    "today",
    "tomorrow",
    "home",
    "ok",
    "U",
    "2",
    "2024",
    "£5.50",
    "www.example.com",
    "!",
    "?",
    ",",
    "don't",
    "Größe",
    "café",
    "…",
    "ＦＲＥＥ",
    "frее",
    "fr\u200bee",
    "привет",
    "你好",
    "こんにちは",
    "สวัสดี",
    "नमस्ते",
    "مرحبا",
    "안녕",
    "🙂",
]


class TextExport(TaskExport):
    """Each column of `data.text` is an input, and so is each of `data.columns`."""

    def __init__(self, scorer: Scorer, graph: Graph) -> None:
        super().__init__(scorer, graph)
        self.names = list(self.roles.texts)
        first, *others = (graph.input(name, object, "The text") for name in self.names)
        text = _blank_if_spaces(first) if others else first
        for column in others:
            text = text + "\n" + _blank_if_spaces(column)
        # `predict` gives no score to a text that a spreadsheet has made an error of.
        graph.flag(text.with_axis().lookup(dict.fromkeys(SHEET_ERRORS, 1), default=0) > 0)
        self.text = graph.value(" ", object) + text + " "
        self.columns = self.input_columns()
        self.cells = read_cells(graph, self.columns, self.roles, {})
        self._folded: dict[Folding, Value] = {}

    def features(self, part: Model) -> Features:
        if type(part.encoder) is not TextAndColumns:
            raise NotExportable(f"model={part.spec.model.name} for texts")
        schema = part.spec.agreed
        units = self._characters(_folding(tuple(Undisguiser.of(schema).table.items())))
        ngrams = _ngram_features(units, part.encoder.vocabulary(schema))
        if not schema.columns:
            return ngrams
        of_columns = concatenate(table_features(self.cells, schema, TABLE.scale))
        return ngrams._replace(dense=of_columns * column_scale(schema))

    def generated_rows(self, random: np.random.Generator, count: int) -> pd.DataFrame:
        def text() -> str:
            return " ".join(random.choice(_WORDS, int(1.7 ** random.uniform(-1, 9.5))))

        texts = {name: [text() for _ in range(count)] for name in self.names}
        return self.generated_cells(self.columns, random, count).assign(**texts)

    def feed(self, batch: Batch) -> Feed:
        feed = {name: fed_strings(batch, name)[batch.rows.positions] for name in self.names}
        return feed | {column.name: fed_cells(column, batch) for column in self.columns}

    def _characters(self, folding: Folding) -> Value:
        """Read once, if both parts of a blend fold alike."""
        if folding not in self._folded:
            self._folded[folding], unsure = characters(self.text, folding, _BITS)
            self.graph.flag(unsure.with_axis())
        return self._folded[folding]


def _blank_if_spaces(text: Value) -> Value:
    return text.matches(f"{character_class(str.isspace)}*").where("", text)


@lru_cache(maxsize=2)
def _folding(look_alikes: tuple[tuple[int, int], ...]) -> Folding:
    undisguise = Undisguiser(dict(look_alikes))
    simplified, in_word = (table.tolist() for table in hashing.character_tables())

    def units(character: str) -> list[int] | None:
        codes = list(map(ord, fold(undisguise(character))))
        if any(code >= len(simplified) for code in codes):
            return None
        return [2 * simplified[code] + in_word[code] for code in codes]

    return units


def _ngram_features(units: Value, vocabulary: Vocabulary) -> SparseRows:
    """From (N, width) characters with zeros between them. All texts are laid end to end."""
    graph = units.graph
    is_character = units > 0
    places = is_character.astype(np.int64).cumsum().compress(is_character)  # from 1 in each text
    rows = is_character.apply("NonZero", dtype=np.int64).take(0, axis=0)
    units = units.compress(is_character)
    codes = units // 2
    visible = ~codes.equals(hashing.SPACE)

    half = len(vocabulary.columns) // 2
    word_rows, word_hashes = _word_ngrams(codes, (units & 1) > 0, visible, rows, vocabulary.lean)
    spelled = visible & (places < hashing.SPELLED_CHARACTERS + 1)
    if vocabulary.lean:
        lengths = (places > 0).astype(np.int64).sum_by(rows, graph.rows())
        spelled = spelled & (lengths.take(rows) < hashing.SPELLED_CHARACTERS + 3)  # two are spaces
    run_rows, run_hashes = _character_ngrams(codes, spelled, visible, rows)
    buckets = concatenate([word_hashes % half, run_hashes % half + half])
    kept = np.flatnonzero(vocabulary.columns >= 0)
    table = dict(zip(kept.tolist(), vocabulary.columns[kept].tolist(), strict=True))
    columns = buckets.lookup(table, default=-1)

    features = len(vocabulary.weights)
    entries = (concatenate([word_rows, run_rows]) * features + columns).compress(columns > -1)
    entries = _distinct(entries)
    rows, columns = entries // features, entries % features
    values = graph.value(vocabulary.weights).take(columns)
    squares = (values * values).astype(np.float64).sum_by(rows, graph.rows())
    norms = squares.apply("Sqrt").astype(np.float32)
    return SparseRows(rows, columns, values / norms.take(rows), features)


def _word_ngrams(
    codes: Value, in_word: Value, visible: Value, rows: Value, lean: bool
) -> tuple[Value, Value]:
    """The text and the hash of each word and each pair of words. A space is a word until then."""
    graph = codes.graph
    begins = ~(in_word & _shifted(in_word, -1))
    starts = begins.nonzero()
    words = begins.astype(np.int64).cumsum() - 1
    places = (codes.positions() - starts.take(words)) & 63
    terms = codes * graph.value(hashing.PLACE_FACTORS, np.int64).take(places) & _LOW_32
    is_word = visible.take(starts)
    hashes = _scrambled(terms.sum_by(words, starts.shape()).compress(is_word))
    rows = rows.take(starts).compress(is_word)
    if lean:
        return rows, hashes

    is_pair = rows[:-1].equals(rows[1:])
    pairs = _scrambled((hashes[:-1] * _FACTOR + hashes[1:]).compress(is_pair))
    return concatenate([rows, rows[1:].compress(is_pair)]), concatenate([hashes, pairs])


def _character_ngrams(
    codes: Value, spelled: Value, visible: Value, rows: Value
) -> tuple[Value, Value]:
    """The text and the hash of each run of 3, 4 and 5, by where its second character stands."""
    hashes = [(_shifted(codes, -1) * _FACTOR + codes) * _FACTOR + _shifted(codes, 1)]
    exists = [spelled]
    for end in (2, 3):
        hashes.append(hashes[-1] * _FACTOR + _shifted(codes, end))
        exists.append(exists[-1] & _shifted(visible, end - 1))
    kept = concatenate(exists)
    return concatenate([rows] * 3).compress(kept), _scrambled(concatenate(hashes).compress(kept))


def _shifted(vector: Value, ahead: int) -> Value:
    """For each position, the element so many places ahead, or 0."""
    if vector.dtype == bool:
        return _shifted(vector.astype(np.uint8), ahead).astype(bool)
    return vector.padded(0, ahead, 0)[ahead:] if ahead > 0 else vector.padded(-ahead, 0, 0)[:ahead]


def _scrambled(hashes: Value) -> Value:
    """`hashing._scramble` of the lowest 32 bits."""
    narrow = hashes.astype(np.uint32)
    narrow = (narrow ^ narrow >> 16) * _FACTOR
    return (narrow ^ narrow >> 15).astype(np.int64)


def _distinct(numbers: Value) -> Value:
    """Ascending."""
    return numbers.apply("Unique", sorted=1)
