"""Noised counts that a site releases once for each period, and then repeats.

A row is in one cell of one period, so however often a table is asked for, it costs each month its
epsilon once. A share of the noise protects only among the sites that it was drawn for, so other
sites get a table of their own.
"""

import hashlib
import io
import json
from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from fl_app.folder import write_atomically
from fl_app.log import log
from fl_app.node.site import ledger
from fl_app.node.site.charges import month_of
from fl_app.node.site.policy import Site
from fl_app.protocol.messages import Refusal
from fl_app.protocol.query import PeriodCounts
from fl_app.protocol.shard import Shard
from fl_app.tasks.periods import EPOCH


def kept_answer(
    site: Site,
    shard: Shard,
    query: PeriodCounts,
    count: Callable[[], np.ndarray],
    add_noise: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """The (periods, cells) answer. `count` gives the exact one, and is called only if needed."""
    plan = shard.plan
    if not shard.population.dataset.roles.period:
        raise Refusal("share_risk needs dates in data.time")
    name = _name(shard, query)
    files = [site.folder / ledger.TABLES / name / f"{period}.npz" for period in query.numbers]
    new = [place for place, file in enumerate(files) if not file.exists()]
    if new:
        months = {place: _months(query, query.numbers[place]) for place in new}
        table = ledger.pay_for_table(site, plan, name, set().union(*months.values()))
        exact = count()
        for place in new:
            is_paid = months[place] <= set(table.months)
            if not is_paid:
                log.warning("The budget of %s cannot pay for shared counts.", min(months[place]))
            # A period whose file was lost must not be told a second time. Others need the noise.
            is_told = is_paid and not table.has_released(query.numbers[place])
            _save(files[place], add_noise(exact[place] * is_told))
    ledger.note_periods(site, name, query.numbers)
    return np.stack([_load(file, query.cells) for file in files])


def _name(shard: Shard, query: PeriodCounts) -> str:
    plan, roles = shard.plan, shard.population.dataset.roles
    sites = sorted(plan.peers[name] for name in plan.trainers)
    what = type(query).__name__, query.subject(shard), roles.time
    terms = [what, sites, plan.noise_share, plan.settings.dp.epsilon]
    return hashlib.sha256(json.dumps(terms).encode()).hexdigest()[:32]


def _months(query: PeriodCounts, period: int) -> set[date]:
    days = range(period * query.days, (period + 1) * query.days)
    return {month_of(EPOCH + timedelta(days=day)) for day in days}


def _save(file: Path, counts: np.ndarray) -> None:
    content, cells = io.BytesIO(), np.flatnonzero(counts)
    np.savez_compressed(content, cells=cells.astype(np.int32), counts=counts[cells])
    write_atomically(file, content.getvalue())


def _load(file: Path, cells: int) -> np.ndarray:
    counts = np.zeros(cells)
    with np.load(file) as stored:
        counts[stored["cells"]] = stored["counts"]
    return counts
