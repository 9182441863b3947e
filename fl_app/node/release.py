"""The one way by which numbers leave a node."""

import io
import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from fl_app.errors import UserError
from fl_app.folder import write_atomically
from fl_app.node.site import admission, kept_counts, ledger, limits, query_trial, run_records
from fl_app.node.site.policy import Site
from fl_app.privacy import masking
from fl_app.privacy.accounting import Release
from fl_app.privacy.noise import laplace_share, noised
from fl_app.protocol import wire
from fl_app.protocol.messages import Plan, QueryCall, Refusal, Request
from fl_app.protocol.query import Arrays, PeriodCounts, Query, Sensitivity
from fl_app.protocol.shard import Shard


def release(
    shard: Shard, request: Request, arrays: Arrays, site: Site | None, key: bytes
) -> Arrays:
    """The node's reply to a request, under the site's policy and ledger, noise and masks.

    `sum` is all its queries' summed arrays end to end. `site` is None in a simulation, and `key`
    is the node's private masking key.
    """
    plan = shard.plan
    if site:
        limits.check_roster(site, plan, request)
        if not plan.protection.exact:
            query_trial.check_arrays(arrays)
        for call in request.queries:
            site.check_query(call.target)
    queries = [wire.decode(call, arrays) for call in request.queries]
    _check_masks(queries, plan, request)

    exact = plan.protection.exact
    reply: Arrays = {}
    vectors = []
    for number, query in enumerate(queries):
        if isinstance(query, PeriodCounts):
            vectors.append(_period_counts(query, shard, site).ravel())
        elif not (exact or query.diagnostic):
            kept = _kept_answer(site, plan, request.queries[number], arrays, query)
            vectors.append(_private_answer(query, shard, site, kept))
        elif site and not exact:
            vectors.append(np.zeros(wire.size(query.shapes(plan))))
        else:
            answer = query.compute(shard)
            vectors.append(wire.pack(answer, query.shapes(plan)))
            reply |= {f"{number}.{name}": answer[name] for name in query.unsummed}
    reply["sum"] = np.concatenate(vectors)
    if request.roster:
        reply["sum"] = _masked(reply["sum"], request, key, wire.digest(plan, request, arrays))
    return reply


def _private_answer(query: Query, shard: Shard, site: Site | None, kept: Path | None) -> np.ndarray:
    """The packed answer with this node's share of the noise, charged before it is computed."""
    plan = shard.plan
    multiplier, sensitivity = _mechanism(query, plan)
    if kept and kept.exists():
        return np.load(kept)
    deviation = multiplier * sensitivity.norm * math.sqrt(plan.noise_share)
    if site:
        limits.check_noise(multiplier, sensitivity)
        query_trial.try_query(query, shard)
        ledger.charge(site, plan, _cost(site, shard, query, multiplier, sensitivity))
    with admission.stopping_on_failure(site, plan) if site else nullcontext():
        exact = wire.pack(query.compute(shard), query.shapes(plan))
        if site and not np.isfinite(exact).all():
            raise ValueError(f"{type(query).__name__} has an answer that is not finite")
    vector = noised(exact, deviation)
    if site:
        run_records.note_release(site, plan, query, len(vector), deviation)
    if kept:
        content = io.BytesIO()
        np.save(content, vector)
        write_atomically(kept, content.getvalue())
    return vector


def _period_counts(query: PeriodCounts, shard: Shard, site: Site | None) -> np.ndarray:
    """The (periods, cells) answer with this node's share of the noise."""
    plan, epsilon = shard.plan, shard.plan.settings.dp.epsilon
    if not epsilon:
        raise Refusal(f"{type(query).__name__} is only for a run with dp")

    def add_noise(counts: np.ndarray) -> np.ndarray:
        return counts + laplace_share(len(counts), epsilon, plan.noise_share)

    def count() -> np.ndarray:
        with admission.stopping_on_failure(site, plan) if site else nullcontext():
            return query.compute(shard)["counts"]

    if not site:
        return np.stack([add_noise(period) for period in count()], dtype=np.float64)
    limits.check_periods(query, plan)
    counts = kept_counts.kept_answer(site, shard, query, count, add_noise)
    variance = 2 * plan.noise_share * math.exp(-epsilon) / math.expm1(-epsilon) ** 2
    run_records.note_release(site, plan, query, counts.size, math.sqrt(variance))
    return counts


def _cost(
    site: Site, shard: Shard, query: Query, multiplier: float, sensitivity: Sensitivity
) -> list[Release]:
    protection = shard.protection
    # Whether a site's only client was sampled shows in how long the site takes.
    only_client = not (protection.within_clients or site.data.client)
    cost = Release(multiplier, 1.0 if only_client else sensitivity.rate)
    if query.reads_all_splits and protection.within_clients:
        return protection.on_all_splits(cost)
    return [cost._replace(held_out=sensitivity.held_out and protection.in_one_split)]


def _kept_answer(
    site: Site | None, plan: Plan, call: QueryCall, arrays: Arrays, query: Query
) -> Path | None:
    """Where a site keeps its answer to this very question, put to these very sites."""
    if not (site and query.remembered):
        return None
    question = wire.digest(plan, Request(queries=(call,)), arrays)
    return site.run_folder(plan.run) / f"answer-{question.hex()[:32]}.npy"


def _check_masks(queries: Sequence[Query], plan: Plan, request: Request) -> None:
    if plan.protection.masked and len(request.roster) != len(plan.trainers):
        raise Refusal("the sum does not cover all the sites of the run")
    protected = request.roster or plan.protection.hides_parties
    if protected and any(query.unsummed for query in queries):
        raise Refusal("the secure sum and dp allow only sums, not each client's own arrays")


def _mechanism(query: Query, plan: Plan) -> tuple[float, Sensitivity]:
    """The noise multiplier, and what it multiplies."""
    sensitivity = query.sensitivity(plan)
    if sensitivity is None:
        name, dp = type(query).__name__, plan.settings.dp.name
        raise Refusal(f"{name} declares no sensitivity, so it cannot run under dp={dp}")
    if plan.noise is None:
        raise Refusal("the run claims dp but asks for a sum without noise")
    return plan.noise, sensitivity


def _masked(vector: np.ndarray, request: Request, key: bytes, context: bytes) -> np.ndarray:
    roster = [bytes.fromhex(public) for public in request.roster]
    try:
        return masking.mask(vector, key, roster, context)
    except UserError as error:  # its wording is fixed, and the remedy is the server's
        raise Refusal(str(error)) from None
