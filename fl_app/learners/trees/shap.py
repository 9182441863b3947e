"""Exact TreeSHAP (Lundberg et al., 2020), computed by LightGBM from a copy of the forest."""

from collections.abc import Iterable

import lightgbm
import numpy as np

from fl_app.learners.trees.forest import ROOT, Forest

_ROOT_COVER = 2**30  # LightGBM counts a node's rows in 32 bits
_WORDS = 8  # of 32 bits, in a rule


class Explainer:
    """Each feature's part in a forest's margins."""

    def __init__(self, forest: Forest, features: int) -> None:
        self.forest = forest
        self.booster = lightgbm.Booster(model_str=_model_text(forest, features))

    def contributions(self, bins: np.ndarray) -> np.ndarray:
        """(N, outputs, features + 1) for (N, features) bins. The last is the mean margin."""
        rows, features = bins.shape
        found = np.zeros((rows, self.forest.outputs, features + 1))
        if rows and len(self.forest):
            flat = self.booster.predict(bins.astype(np.float32), pred_contrib=True)
            found += np.reshape(flat, found.shape)
        found[..., -1] += self.forest.bias
        return found


def _model_text(forest: Forest, features: int) -> str:
    """The forest in LightGBM's format: a tree for each output, and every bin a category."""
    header = {
        "version": ["v4"],
        "num_class": [forest.outputs],
        "num_tree_per_iteration": [forest.outputs],
        "label_index": [0],
        "max_feature_idx": [features - 1],
        "feature_names": [f"f{number}" for number in range(features)],
        "feature_infos": ["none"] * features,
    }
    roots = _roots(forest)
    covers = _covers(forest)
    sections = ["tree\n" + _section(header)]
    for root in np.unique(roots):
        splits = np.flatnonzero(roots == root)
        for output in range(forest.outputs):
            tree = _tree(forest, splits, covers, output)
            sections.append(_section({"Tree": [len(sections) - 1], **tree}))
    return "\n".join([*sections, "end of trees\n"])


def _tree(
    forest: Forest, splits: np.ndarray, covers: np.ndarray, output: int
) -> dict[str, Iterable[object]]:
    """One tree's fields. A child is the place of its split, or the complement of its leaf's."""
    nodes = (2 * splits[:, None] + np.arange(2)).ravel()
    is_leaf = ~np.isin(nodes, forest.parent[splits])
    leaves = nodes[is_leaf]
    children = np.empty(len(nodes), np.int64)
    children[is_leaf] = ~np.arange(len(leaves))
    children[np.searchsorted(nodes, forest.parent[splits[1:]])] = np.arange(1, len(splits))
    goes_left = ~forest.rules[forest.rule[splits]]
    return {
        "num_leaves": [len(leaves)],
        "num_cat": [len(splits)],
        "split_feature": forest.feature[splits].tolist(),
        "threshold": range(len(splits)),  # which of the sets below
        "decision_type": [1] * len(splits),  # by category
        "left_child": children[0::2].tolist(),
        "right_child": children[1::2].tolist(),
        "leaf_value": forest.value[..., output].ravel()[leaves].tolist(),
        "leaf_count": covers[leaves].tolist(),
        "internal_count": (covers[2 * splits] + covers[2 * splits + 1]).tolist(),
        "cat_boundaries": range(0, _WORDS * len(splits) + 1, _WORDS),
        "cat_threshold": goes_left.view("<u4").ravel().tolist(),
    }


def _section(fields: dict) -> str:
    return "".join(f"{name}={' '.join(map(str, values))}\n" for name, values in fields.items())


def _roots(forest: Forest) -> np.ndarray:
    """(S,): the first split of each split's tree."""
    roots = np.arange(len(forest))
    for _ in range(forest.depth()):
        parents = forest.parent[roots]
        roots = np.where(parents == ROOT, roots, parents // 2)
    return roots


def _covers(forest: Forest) -> np.ndarray:
    """(2S,): how much of the training data reaches each node, as whole numbers that add up."""
    right = forest.right_share.astype(float)
    shares = np.column_stack([1 - right, right])
    inner = np.flatnonzero(forest.parent != ROOT)
    above = np.ones(len(forest))
    for _ in range(forest.depth()):
        above[inner] = (above[:, None] * shares).ravel()[forest.parent[inner]]
    covers = np.ceil(_ROOT_COVER * above[:, None] * shares).clip(min=1).astype(np.int64).ravel()
    for _ in range(forest.depth()):
        covers[forest.parent[inner]] = covers[2 * inner] + covers[2 * inner + 1]
    return covers
