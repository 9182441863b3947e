"""Whether a client's column differs grossly from the others': cents against euros, say.

Each client compares its own cells with the summed histograms, so nothing more is sent.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fl_app.data.columns import column_key
from fl_app.data.splits import Split
from fl_app.protocol.messages import Refusal
from fl_app.protocol.shard import Shard
from fl_app.tasks.encoders.cells import Kind, codes, values_of
from fl_app.tasks.encoders.column import FINE_BITS

_MOST_CLIENTS = 50  # more are people or devices, whose numbers differ by nature
_ENOUGH = 30  # cells on each side
_VARIED = 10  # different numbers; fewer may be codes of the site's own
_FAR, _NEAR = 5, 2  # as powers of two
_KIND_BUCKETS = 1 << (32 - FINE_BITS)
_KIND_NAMES = {Kind.NUMBER: "numbers", Kind.DATE: "dates", Kind.TEXT: "text"}


def refuse_mismatch(shard: Shard) -> None:
    """Stop the run, naming the column, unless `data.accept` lists it."""
    population = shard.population
    # Simulated nodes share one population, which the first of them checks.
    if not population.names or population.clients > _MOST_CLIENTS or shard.clients.start:
        return
    dp = shard.plan.settings.dp
    if dp.name == "client" and population.dataset.roles.client:
        return  # a refusal would speak of a single protected client
    for name, agreed in _columns(shard):
        owns = [_train_cells(shard, name, client) for client in range(population.clients)]
        differences = [_difference(cells, agreed, dp.on) for cells in owns]
        found = [client for client, difference in enumerate(differences) if difference]
        if not found:
            continue
        # A large client outweighs the rest, so the blame goes to the rarest kind of difference,
        # and of two clients to the smaller.
        found.sort(key=lambda client: len(owns[client]))
        blamed = min(found, key=lambda client: differences.count(differences[client]))
        column = f'the column "{name}"'
        remedy = f'correct it, or accept the difference with "data.accept={name}"'
        fault = f"{differences[blamed]}; {remedy}"
        # A client's name comes from cells, so it stays at a site.
        whose = f" of {population.name(blamed)}" if population.clients > 1 else ""
        raise Refusal(f"{column}{whose} {fault}", public=f"{column} {fault}")


def _columns(shard: Shard) -> Iterator[tuple[str, dict[str, Any]]]:
    """The file's own columns, with the federation's coarse histogram of each."""
    roles, schema = shard.population.dataset.roles, shard.plan.schema
    checked = set(map(column_key, (*roles.columns, *roles.attributes)))
    checked -= set(map(column_key, roles.accept))
    for name, agreed in zip(schema.columns, schema.encoder.get("coarse", ()), strict=False):
        if column_key(name) in checked and not agreed.get("origin"):
            yield name, agreed


def _train_cells(shard: Shard, name: str, client: int) -> np.ndarray:
    population = shard.population
    rows = population.span(Split.TRAIN, range(client, client + 1))
    return population.rows.take(rows)[column_key(name)]


def _difference(cells: np.ndarray, agreed: dict[str, Any], noised: bool) -> str | None:
    size = len(Kind) * _KIND_BUCKETS
    own = np.bincount(codes(cells).view(np.int64) >> FINE_BITS, minlength=size)
    others = np.zeros(size)
    others[agreed["buckets"]] = agreed["counts"]
    if not noised:  # noised counts have a scale of their own, so the client's stay among them
        others = np.maximum(others - own, 0)
    own_kind, other_kind = _usual_kind(own, 0.9), _usual_kind(others, 0.5 if noised else 0.9)
    if own_kind is None or other_kind is None:
        return None
    if own_kind != other_kind:
        return f"holds {_KIND_NAMES[own_kind]} where the others have {_KIND_NAMES[other_kind]}"
    if own_kind != Kind.NUMBER or len(np.unique(cells["value"][:10_000])) < _VARIED:
        return None

    around_zero = _has_both_signs(others)
    powers, own, others = _by_magnitude(own, others)
    if min(own.sum(), others.sum()) < _ENOUGH:
        return None
    middle = _median(powers, own)
    if noised:  # or a server could find the exact median by trying histograms
        middle = round(middle)
    gap = middle - _median(powers, others)
    has_peers = others[abs(powers - middle) <= _NEAR].sum() > 0.1 * others.sum()
    if abs(gap) < _FAR or (has_peers and not noised):
        return None
    if gap < 0 and around_zero:  # among numbers of both signs, some client lies near 0 by chance
        return None
    return (
        f"holds far {'larger' if gap > 0 else 'smaller'} numbers than the others' (another unit?)"
    )


def _usual_kind(histogram: np.ndarray, share: float) -> Kind | None:
    """The kind that more than `share` of the filled cells have."""
    counts = histogram.reshape(len(Kind), -1).sum(axis=1)
    counts[Kind.BLANK] = 0
    kind = Kind(counts.argmax())
    return kind if counts[kind] > max(_ENOUGH, share * counts.sum()) else None


def _has_both_signs(histogram: np.ndarray) -> bool:
    buckets = Kind.NUMBER * _KIND_BUCKETS + np.arange(_KIND_BUCKETS)
    counts = histogram[buckets]
    negative = counts[values_of(buckets << FINE_BITS) < -1e-30].sum()
    return bool(0.1 * counts.sum() < negative < 0.9 * counts.sum())


def _by_magnitude(*histograms: np.ndarray) -> tuple[np.ndarray, ...]:
    """The ascending log2 of the buckets of numbers other than 0, and each histogram over them."""
    buckets = Kind.NUMBER * _KIND_BUCKETS + np.arange(_KIND_BUCKETS)
    sizes = abs(values_of(buckets << FINE_BITS))
    order = np.argsort(sizes)
    order = order[sizes[order] > 1e-30]
    return np.log2(sizes[order]), *(histogram[buckets[order]] for histogram in histograms)


def _median(values: np.ndarray, counts: np.ndarray) -> float:
    values, counts = values[counts > 0], counts[counts > 0]
    return float(np.interp(counts.sum() / 2, np.cumsum(counts) - counts / 2, values))
