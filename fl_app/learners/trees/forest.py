"""A forest as a list of splits that only ever grows.

Split s makes two nodes: 2s on its left and 2s + 1 on its right. A tree's prediction is the value
of the last node that a row reaches, so a forest is a whole model after any number of splits.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fl_app.errors import UserError
from fl_app.learners.loss import on_grid
from fl_app.tasks.encoders.bins import BINS

ROOT = -1  # the parent of a tree's first split


class Routes(NamedTuple):
    """Tables by node that move a row down one level. A leaf leads to itself.

    After the nodes come the entrances, one above each tree's first split.
    """

    feature: np.ndarray
    rule: np.ndarray  # where the node's rule starts in `goes_right`
    left: np.ndarray
    value: np.ndarray  # (outputs, nodes) float64
    goes_right: np.ndarray  # (rules * BINS,) uint8


@dataclass(frozen=True, eq=False)
class Forest:
    """S splits. The types are narrow because the arrays travel to the nodes in every round."""

    bias: np.ndarray  # (outputs,) float32
    parent: np.ndarray  # (S,) int32: the node that is split, or ROOT
    feature: np.ndarray  # (S,) int16
    rule: np.ndarray  # (S,) int32: a row of `rules`
    value: np.ndarray  # (S, 2, outputs) float32: of the left and the right node
    right_share: np.ndarray  # (S,) float16: of the training rows' hessian
    rules: np.ndarray  # (R, BINS / 8) uint8: a bit for each bin that goes right; none in row 0

    @classmethod
    def empty(cls, bias: np.ndarray) -> Self:
        """A forest that predicts the (outputs,) margins `bias` for every row."""
        return cls(
            bias=on_grid(bias).astype(np.float32),
            parent=np.zeros(0, np.int32),
            feature=np.zeros(0, np.int16),
            rule=np.zeros(0, np.int32),
            value=np.zeros((0, 2, len(bias)), np.float32),
            right_share=np.zeros(0, np.float16),
            rules=np.zeros((1, BINS // 8), np.uint8),
        )

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> Self:
        """From named arrays, among which there may be others."""
        return cls(**{name: arrays[name] for name in FOREST_KEYS})

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays by name, not copied."""
        return {name: getattr(self, name) for name in FOREST_KEYS}

    def __len__(self) -> int:
        return len(self.parent)

    @property
    def outputs(self) -> int:
        """How many numbers a node holds."""
        return len(self.bias)

    def with_splits(
        self,
        parent: np.ndarray,
        feature: np.ndarray,
        goes_right: np.ndarray,
        value: np.ndarray,
        right_share: np.ndarray,
    ) -> Self:
        """A forest with n more splits, whose rules are given as (n, BINS) booleans."""
        numbers = {rule.tobytes(): number for number, rule in enumerate(self.rules)}
        packed = np.packbits(goes_right, axis=1, bitorder="little")
        rule = [numbers.setdefault(bits.tobytes(), len(numbers)) for bits in packed]
        rules = np.frombuffer(bytearray().join(numbers), np.uint8).reshape(-1, BINS // 8)
        return type(self)(
            bias=self.bias,
            parent=_appended(self.parent, parent),
            feature=_appended(self.feature, feature),
            rule=_appended(self.rule, np.array(rule)),
            value=_appended(self.value, on_grid(value)),
            right_share=_appended(self.right_share, right_share),
            rules=rules,
        )

    def first(self, splits: int) -> Self:
        """The forest as it was when it had so many splits."""
        by_split = ("parent", "feature", "rule", "value", "right_share")
        return replace(self, **{name: getattr(self, name)[:splits] for name in by_split})

    def extends(self, earlier: "Forest") -> bool:
        """Whether this forest is `earlier` with or without further splits."""
        pairs = zip(self.arrays().values(), earlier.arrays().values(), strict=True)
        return all(np.array_equal(own[: len(theirs)], theirs) for own, theirs in pairs)

    def depth(self, since: int = 0) -> int:
        """The most splits on any one path, counting those from number `since` on."""
        splits = np.arange(since, len(self))
        depth = 0
        while len(splits):
            depth += 1
            splits = self.parent[splits] // 2
            splits = splits[splits >= since]
        return depth

    @cached_property
    def entrances(self) -> np.ndarray:
        """(trees,): where a row starts in `routes`, for each tree from the oldest on."""
        trees = np.count_nonzero(self.parent == ROOT)
        return 2 * len(self) + np.arange(trees, dtype=np.int32)

    @cached_property
    def routes(self) -> Routes:
        """The forest laid out for scoring."""
        size = 2 * len(self) + len(self.entrances)
        split_nodes = self.parent.copy()
        split_nodes[self.parent == ROOT] = self.entrances
        routes = Routes(
            feature=np.zeros(size, np.int32),
            rule=np.zeros(size, np.int32),
            left=np.arange(size, dtype=np.int32),
            value=np.zeros((self.outputs, size)),
            goes_right=np.unpackbits(self.rules, bitorder="little"),
        )
        routes.feature[split_nodes] = self.feature
        routes.rule[split_nodes] = self.rule * BINS
        routes.left[split_nodes] = 2 * np.arange(len(self))
        routes.value[:, : 2 * len(self)] = self.value.reshape(-1, self.outputs).T
        return routes

    def check(self, features: int, outputs: int) -> None:
        """Refuse values that are not finite, and arrays that would lead a loop out of bounds."""
        size = len(self)
        lists = (self.parent, self.feature, self.rule, self.right_share)
        sound = (
            # In a narrower type an index could overflow after it has been checked here.
            all(array.dtype == _TYPES[name] for name, array in self.arrays().items())
            and self.bias.shape == (outputs,)
            and self.value.shape == (size, 2, outputs)
            and all(array.shape == (size,) for array in lists)
            and self.rules.shape[1:] == (BINS // 8,)
            and 0 < len(self.rules) < 2**31 // BINS
            and np.isfinite(self.bias.sum(dtype=float) + self.value.sum(dtype=float))
            and not self.rules[0].any()
            and _within(self.parent, ROOT, 2 * np.arange(size))
            and _within(self.feature, 0, features)
            and _within(self.rule, 0, len(self.rules))
        )
        if not sound:
            raise UserError("The trees are damaged, or belong to another schema; train again.")


FOREST_KEYS = tuple(field.name for field in fields(Forest))
_TYPES = {name: array.dtype for name, array in Forest.empty(np.zeros(1)).arrays().items()}


def _appended(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.concatenate([old, new.astype(old.dtype)])


def _within(values: np.ndarray, first: int, stop: int | np.ndarray) -> bool:
    return bool(((first <= values) & (values < stop)).all())
