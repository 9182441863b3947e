"""The one way by which numbers leave a node."""

import math
from collections.abc import Sequence

import numpy as np

from fl_app.errors import UserError
from fl_app.node.site import ledger
from fl_app.node.site.policy import Site
from fl_app.privacy import masking
from fl_app.privacy.accounting import Release
from fl_app.privacy.noise import noised
from fl_app.protocol import wire
from fl_app.protocol.messages import Plan, Refusal, Request
from fl_app.protocol.query import Arrays, Query, Sensitivity
from fl_app.protocol.shard import Shard


def release(
    queries: Sequence[Query], shard: Shard, request: Request, site: Site | None, key: bytes
) -> Arrays:
    """The node's reply to some queries, under the site's policy and ledger, noise and masks.

    `sum` is all their summed arrays end to end. `site` is None in a simulation, and `key` is the
    node's private masking key.
    """
    plan = shard.plan
    _check_masks(queries, plan, request, site)
    sensitivities = [_sensitivity(query, plan) for query in queries]
    if site and not all(query.diagnostic for query in queries):
        costs = [Release(plan.noise, s.rate) for s in sensitivities if s and plan.noise]
        ledger.charge(site, plan, costs)

    reply: Arrays = {}
    vectors = []
    for number, (query, sensitivity) in enumerate(zip(queries, sensitivities, strict=True)):
        shapes = query.shapes(plan)
        if site and plan.settings.dp.on and query.diagnostic:
            vectors.append(np.zeros(wire.size(shapes)))
            continue
        answer = query.compute(shard)
        vector = wire.pack(answer, shapes)
        if sensitivity and plan.noise:
            vector = noised(vector, plan.noise * sensitivity.norm * math.sqrt(plan.noise_share))
        vectors.append(vector)
        reply |= {f"{number}.{name}": answer[name] for name in query.unsummed}
    reply["sum"] = _masked(np.concatenate(vectors), request, key)
    return reply


def _check_masks(queries: Sequence[Query], plan: Plan, request: Request, site: Site | None) -> None:
    if site and not request.roster and not site.allow_unmasked:
        raise Refusal("it sends nothing unmasked unless its config has allow-unmasked = true")
    if plan.settings.secure_sum and len(request.roster) != len(plan.trainers):
        raise Refusal("the sum does not cover all the sites of the run")
    protected = request.roster or plan.settings.dp.on
    if protected and any(query.unsummed for query in queries):
        raise Refusal("the secure sum and dp allow only sums, not each client's own arrays")


def _sensitivity(query: Query, plan: Plan) -> Sensitivity | None:
    """What the query's noise is scaled to. None if it gets no noise."""
    dp = plan.settings.dp
    if not dp.on or query.diagnostic:
        return None
    sensitivity = query.sensitivity(plan)
    if sensitivity is None:
        name = type(query).__name__
        raise Refusal(f"{name} declares no sensitivity, so it cannot run under dp={dp.name}")
    if plan.noise is None:
        raise Refusal("the run claims dp but asks for a sum without noise")
    return sensitivity


def _masked(vector: np.ndarray, request: Request, key: bytes) -> np.ndarray:
    if not request.roster:
        return vector
    roster = [bytes.fromhex(public) for public in request.roster]
    try:
        return masking.mask(vector, key, roster, request.counter)
    except UserError as error:  # its wording is fixed, and the remedy is the server's
        raise Refusal(str(error)) from None
