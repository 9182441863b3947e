"""Class names: which spellings mean the same class, and in what order classes stand."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from fl_app.data.columns import column_key
from fl_app.data.values import texts
from fl_app.errors import UserError

MAX_CLASSES = 1000
OTHER = "<other>"  # a class that takes every label without a class of its own
# A spreadsheet saves TRUE and FALSE in its user's language.
_YES = "1 true yes wahr ja vrai oui verdadero sí vero sì verdadeiro sim waar"
_NO = "0 false no falsch nein faux non falso não onwaar nee"
TRUTH = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)
_NEVER_A_CLASS = ("#n/a", "<na>", "\\n")
MAYBE_BLANK = ("na", "n/a", "nan", "null")


def label_key(label: str) -> str:
    """What two spellings of one class have in common: `Spam.` and `spam`, `1.0` and `1`."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", column_key(label).removesuffix(".") or ".")


def categories(column: pd.Series) -> pd.Categorical:
    """A column's trimmed texts, each stored once. A blank has the code -1."""
    codes, distinct = pd.factorize(column)
    trimmed = texts(pd.Series(distinct)).str.normalize("NFKC").str.strip()
    trimmed = trimmed.str.replace(r"^(-?[0-9]+)\.0$", r"\1", regex=True)  # ids saved as floats
    merged, names = pd.factorize(trimmed.mask(trimmed == ""))
    return pd.Categorical.from_codes(np.append(merged, -1)[codes], names.astype("str"))


def read_labels(column: pd.Series) -> pd.Categorical:
    """Like `categories`; beside numbers, or yes and no, a marker such as `null` is a blank."""
    labels = categories(column)
    if len(labels.categories) > MAX_CLASSES:
        return labels
    keys = {name: label_key(name) for name in labels.categories}
    blank = set(_NEVER_A_CLASS)
    real = set(keys.values()) - {*blank, *MAYBE_BLANK, "none", "?", "-"}
    if real and all(key in TRUTH or key.lstrip("-").isdigit() for key in real):
        blank.update(MAYBE_BLANK)
    if len(real) > 1 and real <= TRUTH.keys():
        blank.update(("none", "?", "-"))
    return labels.remove_categories([name for name in keys if keys[name] in blank])


def merge_classes(spellings: Iterable[str]) -> tuple[str, ...]:
    """One name per class, in an order that does not depend on who spelled it how."""
    distinct = sorted(set(spellings), key=lambda name: (-len(name), name))
    names = dict(zip(_keys(distinct), distinct, strict=True))
    return tuple(names[key] for key in sorted(names, key=natural))


def class_indices(labels: pd.Categorical, classes: Sequence[str]) -> np.ndarray:
    """Each label's place in `classes`, or -1."""
    keys = _keys([*classes, *labels.categories], classes)
    places = {key: place for place, key in enumerate(keys[: len(classes)])}
    other = places.get(OTHER, -1)
    return np.array([places.get(key, other) for key in keys[len(classes) :]] + [-1])[labels.codes]


def rarer_last(classes: tuple[str, ...], counts: np.ndarray) -> tuple[str, ...]:
    """Of two classes the rarer is the positive one, unless they are about level."""
    return classes[::-1] if counts[0] < 0.8 * counts[1] else classes


def is_yes_or_no(classes: Iterable[str]) -> bool:
    return all(label_key(name) in TRUTH for name in classes)


def check_classes(labels: pd.Categorical, column: str) -> None:
    """Refuse a column that holds measurements or ids rather than classes."""
    distinct = len(labels.categories)
    numbers = pd.to_numeric(labels.categories[:MAX_CLASSES].str.replace(",", "."), errors="coerce")
    measured = distinct > 10 and numbers.notna().all() and (numbers % 1 != 0).any()
    if distinct > MAX_CLASSES or measured or distinct > max(20, len(labels) / 2):
        raise UserError(
            f'Column "{column}" has {distinct:,} different values, so it looks continuous or like '
            f"an id; fl-app predicts classes (at most {MAX_CLASSES:,}), so group them first."
        )


def natural(text: str) -> list[str]:
    """A sort key that puts `bank 2` before `bank 10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def _keys(labels: Sequence[str], classes: Sequence[str] | None = None) -> list[str]:
    keys = [label_key(label) for label in labels]
    if is_yes_or_no(classes or labels):
        return [str(int(TRUTH[key])) if key in TRUTH else key for key in keys]
    return keys
