"""Class names: which spellings mean the same class, and in what order classes stand."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import compress

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.blanks import NEVER_A_NAME, SOMETIMES_BLANK, USUALLY_BLANK
from fl_app.data.columns import column_key
from fl_app.data.records import Cells
from fl_app.data.values import text_of, texts
from fl_app.errors import UserError

MAX_CLASSES = 1000
OTHER = "<other>"  # a class that takes every label without a class of its own

# A spreadsheet saves TRUE and FALSE in its user's language.
_YES = "1 true yes wahr ja vrai oui verdadero sí vero sì verdadeiro sim waar"
_NO = "0 false no falsch nein faux non falso não onwaar nee"
TRUTH = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)
# These mean yes and no only where no other class or category stands against it.
_LETTERS = {"y": True, "n": False, "t": True, "f": False}
_MINUS_ONE = "-1"
YES_OR_NO = TRUTH | _LETTERS
_ANSWERS = YES_OR_NO | {_MINUS_ONE: False}

_OPPOSITES = (("no", "yes"), ("false", "true"), ("ham", "spam"))
_ZERO_DECIMALS = re.compile(r"^(-?\d+)[.,](?:00?|0{4,})$")  # three zeros may be a thousand
_FLOAT_ID = re.compile(r"^(-?[0-9]+)\.0$")
_EXPONENT = re.compile(r"[0-9](\.[0-9]{1,16})?[eE]\+[0-9][0-9]")
_ROUNDED_ID = re.compile(r"[1-9][.,][0-9]{1,5}E\+(1[1-9]|[2-9][0-9])")
_STRAY_ROWS, _STRAY_SHARE = 4, 0.01  # the most rows, and share of the rows, that are strays


def label_key(label: str) -> str:
    """What two spellings of one class have in common: `Spam.` and `spam`, `1.0` and `1`."""
    return _ZERO_DECIMALS.sub(r"\1", column_key(label).removesuffix(".") or ".")


def categories(column: pd.Series | Cells, markers: Collection[str] = ()) -> pd.Categorical:
    """A column's trimmed texts, each stored once. A blank, or one of `markers`, gets -1."""
    if isinstance(column, Cells):
        index, distinct = np.arange(len(column)), [text_of(cell) or "" for cell in column]
    else:
        index, found = pd.factorize(column)
        distinct = texts(pd.Series(found)).fillna("").tolist()
    places = {"": -1}
    names = ("" if text.lower() in markers else trimmed(text) for text in distinct)
    codes = [places.setdefault(name, len(places) - 1) for name in names]
    return categorical(np.array([*codes, -1])[index], list(places)[1:])


def categorical(codes: np.ndarray, names: Sequence[str]) -> pd.Categorical:
    """As `pd.Categorical.from_codes`, but quick for a few names that recur."""
    make_dtype = _dtype if sum(map(len, names)) <= 2000 else _dtype.__wrapped__
    return pd.Categorical.from_codes(codes, dtype=make_dtype(tuple(names)), validate=False)


@lru_cache(maxsize=256)
def _dtype(names: tuple[str, ...]) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(pd.Index(names, dtype="str"))


def trimmed(text: str) -> str:
    """A label or an id, without what a program may have made of a whole number: 7.0 or 1.2E+03."""
    text = unicodedata.normalize("NFKC", text).strip()
    if "+" in text and _ROUNDED_ID.fullmatch(text):  # different ids would be taken for one
        raise UserError(f'A spreadsheet has rounded the id "{text}"; save its column as text.')
    if "+" in text and _EXPONENT.fullmatch(text) and float(text).is_integer():
        return f"{Decimal(text):.0f}"
    return _FLOAT_ID.sub(r"\1", text) if text.endswith(".0") else text


def read_labels(column: pd.Series | Cells, data: Data) -> pd.Categorical:
    """Like `categories`, with markers such as `null` as blanks unless `data.classes` lists them."""
    labels = categories(column)
    if len(labels.categories) > MAX_CLASSES:
        return labels
    keys = {name: label_key(name) for name in labels.categories}
    markers = _markers_beside(keys.values())
    if data.settled:  # the other rows' labels must not decide
        markers = (USUALLY_BLANK | SOMETIMES_BLANK) - set(map(label_key, data.settled.labels))
    blank = {*markers, *NEVER_A_NAME} - set(map(label_key, data.classes))
    return labels.remove_categories([name for name in keys if keys[name] in blank])


def _markers_beside(keys: Iterable[str]) -> frozenset[str]:
    """What stands for no label beside numbers, or yes and no. Beside words, `NA` may be a class."""
    markers = USUALLY_BLANK | SOMETIMES_BLANK
    real = set(keys) - {*markers, *NEVER_A_NAME}
    if len(real) > 1 and _are_answers(real):
        return markers
    are_numbers = real and all(key in _ANSWERS or key.lstrip("-").isdigit() for key in real)
    return USUALLY_BLANK if are_numbers else frozenset()


def merge_classes(spellings: Iterable[str]) -> tuple[str, ...]:
    """One name per class, in an order that does not depend on who spelled it how."""
    # The last spelling of a class names it: the shortest, and a digit rather than a letter.
    distinct = sorted(set(spellings), key=lambda name: (-len(name), name.isdigit(), name))
    keys = [label_key(name) for name in distinct]
    if _are_answers(keys):
        keys = list(map(_answer, keys))
    names = dict(zip(keys, distinct, strict=True))
    return tuple(names[key] for key in sorted(names, key=natural))


def shared_spelling(parties: Sequence[Collection[str]]) -> dict[str, str]:
    """What to rename so that a party's -1 and 1 match another's 0 and 1.

    Within one party -1 and 0 are different classes, so only the parties' own lists can tell.
    """
    keys = [set(map(label_key, names)) for names in parties]
    others = set().union(*keys) - {_MINUS_ONE}
    noes = {key for key in others if _ANSWERS.get(key) is False}
    if not (noes and _are_answers(others)) or any(_MINUS_ONE in own and own & noes for own in keys):
        return {}
    return {name: "0" for names in parties for name in names if label_key(name) == _MINUS_ONE}


def merge_parties(parties: Sequence[Collection[str]]) -> tuple[str, ...]:
    """`merge_classes` over the classes that each party has."""
    renamed = shared_spelling(parties)
    return merge_classes(renamed.get(name, name) for names in parties for name in names)


def class_indices(labels: pd.Categorical, classes: Sequence[str]) -> np.ndarray:
    """Each label's place in `classes`, or -1."""
    wanted = [label_key(name) for name in classes]
    found = [label_key(name) for name in labels.categories]
    if _are_answers(wanted) and len(set(map(_answer, wanted))) == len(wanted):
        # Labels that hold both -1 and 0 mean a third class by one of them.
        apart = {_MINUS_ONE, "0"} - set(wanted) if {_MINUS_ONE, "0"} <= set(found) else set()
        found = ["" if key in apart else _answer(key) for key in found]
        wanted = list(map(_answer, wanted))
    places = {key: place for place, key in enumerate(wanted)}
    other = places.get(OTHER, -1)
    return np.array([places.get(key, other) for key in found] + [-1])[labels.codes]


def stray_labels(parties: Sequence[pd.Categorical]) -> tuple[str, ...]:
    """Each spelling of a few rows' classes, beside two classes that hold all the other rows."""
    spellings = sorted({name for labels in parties for name in labels.categories})
    classes = merge_classes(spellings)
    if len(classes) <= 2:
        return ()
    rows = np.concatenate([class_indices(labels, classes) for labels in parties])
    counts = np.bincount(rows, minlength=len(classes))
    by_size = np.argsort(-counts, kind="stable")
    strays = counts[by_size[2:]].sum()
    if strays > min(_STRAY_ROWS, _STRAY_SHARE * counts.sum(), counts[by_size[1]] / 5):
        return ()
    places = class_indices(pd.Categorical(spellings), classes)
    return tuple(compress(spellings, np.isin(places, by_size[2:])))


def is_yes_or_no(classes: Iterable[str]) -> bool:
    """Whether the names say which class is the positive one. -1 often marks the outliers."""
    keys = set(map(label_key, classes))
    return _are_answers(keys) and _MINUS_ONE not in keys


def with_opposite(classes: tuple[str, ...]) -> tuple[str, ...]:
    """A lone class such as `no`, with the one that goes without saying."""
    if len(classes) != 1:
        return classes
    for pair in _OPPOSITES:
        if label_key(classes[0]) in pair:
            return pair
    return ("0", "1") if is_yes_or_no(classes) else classes


def check_classes(labels: pd.Categorical, column: str) -> None:
    """Refuse a column that holds measurements or ids rather than classes."""
    distinct = len(labels.categories)
    numbers = pd.to_numeric(labels.categories[:MAX_CLASSES].str.replace(",", "."), errors="coerce")
    measured = distinct > 10 and numbers.notna().all() and (numbers % 1 != 0).any()
    if distinct > MAX_CLASSES or measured or distinct > max(20, len(labels) / 2):
        raise UserError(
            f'Column "{column}" has {distinct:,} different values, so it looks continuous or like '
            f"an id. Group them into at most {MAX_CLASSES:,} classes or, for a table's numbers, "
            "set task.predict=number."
        )


def natural(text: str) -> list[str]:
    """A sort key that puts `bank 2` before `bank 10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def _are_answers(keys: Collection[str]) -> bool:
    """Whether all these say yes or no. N and F, for normal and fraud, do not."""
    keys = set(keys)
    if not keys <= _ANSWERS.keys():
        return False
    if _MINUS_ONE in keys and any(_ANSWERS[key] is False for key in keys - {_MINUS_ONE}):
        return False
    half_pairs = [pair for pair in ("yn", "tf") if len(keys & set(pair)) == 1]
    return len(half_pairs) < 2


def _answer(key: str) -> str:
    return str(int(_ANSWERS[key])) if key in _ANSWERS else key
