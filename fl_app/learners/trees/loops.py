"""The two inner loops: moving rows down trees, and summing gradients by node and bin.

Each is written in NumPy here, and for Numba in `compiled`. Both give the same bits. Numba is
several times faster but takes a second to start, so only large inputs use it.
"""

import numpy as np

from fl_app.learners.trees.forest import Forest, Routes

COMPILED_FROM = 45_000  # rows
_CELLS_AT_ONCE = 2**14  # rows times trees; more would not fit in the processor's cache
_ROWS_AT_ONCE = 2**17


def descend(
    routes: Routes, bins: np.ndarray, nodes: np.ndarray, levels: int, margins: np.ndarray
) -> None:
    """Move each row down each tree, and add the change in its values to its margins.

    `bins` is (features, N). `nodes` (trees, N) and `margins` (outputs, N) are changed in place.
    """
    trees, rows = nodes.shape
    if rows >= COMPILED_FROM:
        from fl_app.learners.trees import compiled

        compiled.descend(routes, bins, nodes, levels, margins)
        return
    flat_bins = bins.ravel()
    at_once = max(1, _CELLS_AT_ONCE // max(1, trees))
    for first in range(0, rows, at_once):
        some = slice(first, first + at_once)
        row = np.arange(first, min(first + at_once, rows))
        node = nodes[:, some].astype(np.intp)
        margins[:, some] -= routes.value.take(node, axis=1).sum(axis=1)
        for _ in range(levels):
            bin_ = flat_bins.take(routes.feature.take(node) * np.intp(rows) + row)
            right = routes.goes_right.take(routes.rule.take(node) + bin_)
            node = (routes.left.take(node) + right).astype(np.intp)
        margins[:, some] += routes.value.take(node, axis=1).sum(axis=1)
        nodes[:, some] = node


def margins_of(
    forest: Forest, bins: np.ndarray, depth: int, trees: int | None = None
) -> np.ndarray:
    """(outputs, N) for (features, N) bins, from all trees or from the first `trees`."""
    margins = np.repeat(forest.bias[:, None].astype(float), bins.shape[1], axis=1)
    entrances = forest.entrances[:trees]
    at_once = max(1, 16 * _ROWS_AT_ONCE // max(1, bins.shape[1]))
    for first in range(0, len(entrances), at_once):
        nodes = np.repeat(entrances[first : first + at_once, None], bins.shape[1], axis=1)
        descend(forest.routes, bins, nodes, depth, margins)
    return margins


def histograms(
    bins: list[np.ndarray],
    slots: list[list[np.ndarray]],
    derivatives: np.ndarray,
    shapes: list[tuple[int, int]],
) -> list[np.ndarray]:
    """For each feature, the sums of `derivatives` by slot and bin, as (outputs, slots, bins).

    A feature has (N,) bins, and (N,) slots in each tree that uses it. `derivatives` is
    (outputs, N) complex, so that one addition serves the gradient and the hessian.
    """
    sums = [np.zeros((len(derivatives), *shape), complex) for shape in shapes]
    if derivatives.shape[1] >= COMPILED_FROM:
        from fl_app.learners.trees import compiled

        compiled.accumulate(sums, bins, slots, derivatives)
        return sums
    for feature_sums, feature_bins, feature_slots in zip(sums, bins, slots, strict=True):
        width = feature_sums.shape[2]
        for slot in feature_slots:
            cells = slot * np.intp(width) + feature_bins
            for output_sums, values in zip(feature_sums, derivatives, strict=True):
                np.add.at(output_sums.ravel(), cells, values)
    return sums
