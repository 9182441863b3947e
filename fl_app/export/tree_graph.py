"""The graph of `BoostedTrees`, with the bins of its `Binner`."""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import numpy_helper

from fl_app.data.cells import CELL
from fl_app.data.columns import column_key
from fl_app.export.categories import level_numbers
from fl_app.export.graph import ML, Value, concatenate
from fl_app.export.table_inputs import Cells, lowest_values
from fl_app.learners.trees.forest import ROOT, Forest
from fl_app.tasks.encoders.bins import (
    BINS,
    DAYS_FROM_MONDAY,
    OTHER,
    Feature,
    column_features_of,
    features_of,
)
from fl_app.tasks.encoders.column_cells import codes
from fl_app.tasks.encoders.encoder import Schema


def tree_margins(forest: Forest, cells: Cells, schema: Schema, own_bins: Value | None) -> Value:
    """(N, outputs) float32. `own_bins` (N, k) are those of the task's own features, if any.

    A split of numbers compares the value itself. Any other split gets an input of its own, which
    is 1 if the row's bin goes right.
    """
    features = features_of(schema)
    goes_right = np.unpackbits(forest.rules, axis=1, bitorder="little").astype(bool)
    own = len(features) - len(column_features_of(schema))
    ordered = [place for place in range(own, len(features)) if features[place].ordered]
    thresholds = {place: _thresholds(features[place]) for place in ordered}

    tests = {}
    by_bins: list[tuple[int, int]] = []
    for place, rule in set(zip(forest.feature.tolist(), forest.rule.tolist(), strict=True)):
        sides = goes_right[rule, : features[place].bins]
        if place in thresholds and (np.diff(sides[1:].astype(int)) >= 0).all():
            first_right = np.count_nonzero(~sides[1:])
            tests[place, rule] = ordered.index(place), thresholds[place][first_right], sides[OTHER]
        else:
            tests[place, rule] = len(ordered) + len(by_bins), 0.5, False
            by_bins.append((place, rule))

    inputs = [_ordered_values([features[place] for place in ordered], cells, schema)]
    if by_bins:
        of_columns = {place for place, _ in by_bins if place >= own}
        binned = sorted(of_columns, key=lambda place: features[place].ordered)
        blocks = [own_bins] if own_bins else []
        blocks += _bins([features[place] for place in binned], cells, schema)
        places = [*range(own), *binned]
        bins = concatenate(blocks).take([places.index(place) for place, _ in by_bins])
        table = bins.graph.value(goes_right.ravel())
        inputs.append(table.take(bins + [rule * BINS for _, rule in by_bins]).astype(np.float64))
    attributes = _ensemble(forest, tests)
    return concatenate(inputs).apply(
        "TreeEnsembleRegressor", dtype=np.float32, domain=ML, **attributes
    )


def _thresholds(feature: Feature) -> np.ndarray:
    """The lowest value of bin 1, of bin 2 and so on, and last one that no value reaches."""
    if feature.exact:
        return np.array([-np.inf, *feature.edges, np.inf])
    edges = np.array([(feature.kind, edge) for edge in feature.edges], CELL)
    return np.array([-np.inf, *lowest_values(codes(edges)), np.inf])


def _ordered_values(features: list[Feature], cells: Cells, schema: Schema) -> Value:
    """(N, len(features))."""
    if not features:
        return cells.numbers[:0]
    wanted = [(column_key(schema.columns[feature.column]), feature.kind) for feature in features]
    values = cells.values(wanted, schema)
    cycles = np.array([feature.cycle for feature in features])
    if not cycles.any():
        return values
    cyclic = (values + DAYS_FROM_MONDAY) % np.where(cycles, cycles, 1)
    return values.graph.value(cycles > 0).where(cyclic, values)


def _bins(features: list[Feature], cells: Cells, schema: Schema) -> list[Value]:
    """Blocks of (N, len(features)) int64, for features of which the categories come first."""
    categories = [feature for feature in features if not feature.ordered]
    blocks = []
    if categories:
        keys = [column_key(schema.columns[feature.column]) for feature in categories]
        levels, shifts = [one.levels for one in categories], [one.shift for one in categories]
        blocks.append(level_numbers(cells.codes_of(keys, schema), levels, shifts))
    for feature in features[len(categories) :]:
        reached = _ordered_values([feature], cells, schema) >= _thresholds(feature)
        blocks.append(reached.astype(np.int64).sum(keepdims=True))
    return blocks


def _ensemble(
    forest: Forest, tests: dict[tuple[int, int], tuple[int, float, bool]]
) -> dict[str, Any]:
    """The attributes of `TreeEnsembleRegressor`. A first tree of one leaf holds the bias.

    `tests` gives, by feature and rule: the input, its threshold, and whether a blank goes right.
    """
    nodes: dict[str, list[Any]] = defaultdict(list)
    leaves: dict[str, list[Any]] = defaultdict(list)

    def add_node(tree: int, node: int, split: int | None) -> None:
        test = (
            (0, 0.0, False) if split is None else tests[forest.feature[split], forest.rule[split]]
        )
        left = 0 if split is None else 2 * split + 1
        nodes["treeids"].append(tree)
        nodes["nodeids"].append(node)
        nodes["modes"].append("LEAF" if split is None else "BRANCH_LT")
        nodes["featureids"].append(test[0])
        nodes["values"].append(test[1])
        nodes["missing_value_tracks_true"].append(int(not test[2]))
        nodes["truenodeids"].append(left)
        nodes["falsenodeids"].append(left and left + 1)

    def add_leaf(tree: int, node: int, values: np.ndarray) -> None:
        add_node(tree, node, None)
        leaves["treeids"] += [tree] * len(values)
        leaves["nodeids"] += [node] * len(values)
        leaves["ids"] += range(len(values))
        leaves["weights"] += values.tolist()

    add_leaf(0, 0, forest.bias)
    split_of = {node: split for split, node in enumerate(forest.parent.tolist())}
    for tree, root in enumerate(np.flatnonzero(forest.parent == ROOT).tolist(), start=1):
        add_node(tree, 0, root)
        waiting = [2 * root + 1, 2 * root]
        while waiting:
            node = waiting.pop()
            split = split_of.get(node)
            if split is None:
                add_leaf(tree, node + 1, forest.value[divmod(node, 2)])
            else:
                add_node(tree, node + 1, split)
                waiting += [2 * split + 1, 2 * split]
    return {
        "n_targets": forest.outputs,
        "nodes_values_as_tensor": numpy_helper.from_array(np.array(nodes.pop("values"), float)),
        "target_weights_as_tensor": numpy_helper.from_array(np.array(leaves.pop("weights"), float)),
        **{f"nodes_{name}": column for name, column in nodes.items()},
        **{f"target_{name}": column for name, column in leaves.items()},
    }
