"""Whether a client's column differs grossly from the others': cents against euros, say.

Each client compares its own cells with the summed histograms, so nothing more is sent. A refusal
still tells the server something, so under DP a site decides on it with noise.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fl_app.data.columns import column_key
from fl_app.data.splits import Split
from fl_app.log import log
from fl_app.privacy.noise import gaussian
from fl_app.protocol.messages import Plan, Refusal
from fl_app.protocol.shard import Shard
from fl_app.tasks.encoders.column import columns_of
from fl_app.tasks.encoders.column_cells import Kind
from fl_app.tasks.encoders.comparison import coarse_histogram, difference, lost_zeros, votes
from fl_app.tasks.rows import Rows

_MOST_CLIENTS = 50  # more are people or devices, whose numbers differ by nature
_CHECK_SHARE = 0.1  # of a count's privacy cost
_CLEAR_OF_NOISE = 4  # deviations
_FAULT = re.compile(r' refuses: the column ".+" (holds|differs) .+')


def check_share(plan: Plan) -> float:
    """The share of a count's squared sensitivity that pays for the check, and not for counting."""
    at_sites_under_dp = plan.peers and plan.settings.dp.on
    return _CHECK_SHARE if at_sites_under_dp and "coarse" in plan.schema.encoder else 0.0


def refuse_mismatch(shard: Shard) -> None:
    """Stop the run, naming the column, unless `data.accept` lists it."""
    if check_share(shard.plan):
        _refuse_with_noise(shard)
        return
    parties = _parties(shard)
    if not parties:
        return
    count = max(len(parties), len(shard.plan.peers))
    for name, agreed in _columns(shard):
        owns = {party: rows[column_key(name)] for party, rows in parties.items()}
        # A party cannot take its own cells out of noised counts, but a simulation has them all.
        if shard.plan.settings.dp.on:
            agreed = coarse_histogram(np.concatenate(list(owns.values())))
        differences = {party: difference(cells, agreed, count) for party, cells in owns.items()}
        found = {party: how for party, how in differences.items() if how}
        if not found:
            continue
        # A large party outweighs the rest, so the blame goes to the rarest kind of difference,
        # and of two parties to the smaller.
        alike = Counter(found.values())
        blamed = min(found, key=lambda party: (alike[found[party]], len(owns[party])))
        fault = f"{found[blamed]}; {_remedy(name, found[blamed])}"
        raise Refusal(
            f"{_whose(name, blamed, parties)} {fault}", public=f'the column "{name}" {fault}'
        )


def blame(reasons: Mapping[str, str], sites: Sequence[str]) -> str:
    """What to tell of these sites' refusals. A large site that differs makes the others refuse."""
    found = {site: _FAULT.search(reason) for site, reason in reasons.items()}
    faults = {site: fault[0] for site, fault in found.items() if fault}
    if len(faults) < len(reasons):
        return next(iter(reasons.values()))
    counts = Counter(faults.values())
    rarest = min(counts, key=counts.__getitem__)
    first, *alike = (site for site in faults if faults[site] == rarest)
    told = reasons[first] + (f" The same goes for {', '.join(alike)}." if alike else "")
    others = [site for site in sites if site not in reasons]
    if len(counts) == 1 and 0 < len(others) < len(reasons):
        told += f" As these are most sites, look first at {', '.join(others)}."
    return told


def refuse_lost_zeros(shard: Shard) -> None:
    """Stop at codes such as `742` for the others' `0742`, which only the final schema shows.

    A site under DP has no budget left for this refusal, so it tells only its own log.
    """
    plan, checked = shard.plan, _checked(shard)
    columns = columns_of(plan.agreed) if plan.agreed else {}
    parties = _parties(shard) if columns else {}
    if not (plan.peers or len(parties) > 1):
        return
    for party, rows in parties.items():
        for name, (key, column) in zip(plan.schema.columns, columns.items(), strict=False):
            found = key in checked and column.text_levels and lost_zeros(rows[key], column)
            if not found:
                continue
            fault = f"lacks the leading zeros of the others' codes; {_remedy(name)}"
            told = f'{_whose(name, party, parties)}, with "{found[0]}" for "{found[1]}", {fault}'
            if not (plan.peers and plan.settings.dp.on):
                raise Refusal(told, public=f'the column "{name}" {fault}')
            log.warning("At this site %s.", told)


def _parties(shard: Shard) -> dict[str, Rows]:
    """The training rows of each client or, where these are many, of the site or of each file."""
    population = shard.population
    if shard.clients.start:  # simulated nodes share one population, which the first one checks
        return {}
    if population.names and population.clients <= _MOST_CLIENTS:
        return {
            name: population.rows.take(population.span(Split.TRAIN, range(client, client + 1)))
            for client, name in enumerate(population.names)
        }
    files = population.dataset.files
    if not (shard.plan.peers or 1 < len(files) <= _MOST_CLIENTS):
        return {}
    rows = population.rows.take(population.span(Split.TRAIN))
    if shard.plan.peers:
        return {shard.name: rows}
    assert rows.picked is not None  # their places in the dataset
    return {
        name: rows.take(np.flatnonzero((file.start <= rows.picked) & (rows.picked < file.stop)))
        for name, file in files.items()
    }


def _whose(name: str, party: str, parties: Mapping[str, Rows]) -> str:
    """A client's name comes from cells, so this stays at a site."""
    return f'the column "{name}" of {party}' if len(parties) > 1 else f'the column "{name}"'


def _refuse_with_noise(shard: Shard) -> None:
    """The check at a site, within what the ledger has charged for this count.

    One unit moves each column's lead, and so the largest, by at most 1. The check's share pays for
    comparing that with the threshold. A site that refuses sends no counts, so their share then
    pays for naming the column.
    """
    multiplier = shard.plan.noise
    assert multiplier
    deviation = multiplier / math.sqrt(_CHECK_SHARE)
    threshold = _CLEAR_OF_NOISE * deviation
    columns = list(_columns(shard))
    polls = [
        votes(_one_cell_a_unit(shard, name), agreed, _rows(shard), threshold)
        for name, agreed in columns
    ]
    leads = np.array([poll.lead for poll in polls])
    if not columns or leads.max() + gaussian(1, deviation)[0] <= threshold:
        return
    naming_deviation = multiplier * math.sqrt(len(leads) / (1 - _CHECK_SHARE))
    blamed = np.argmax(leads + gaussian(len(leads), naming_deviation))
    name = columns[blamed][0]
    vaguely = "differs grossly from the others' (another unit, or text for numbers?)"
    raise Refusal(
        f'the column "{name}" {polls[blamed].difference or vaguely}; {_remedy(name)}',
        public=f'the column "{name}" {vaguely}; {_remedy(name)}',
    )


def _columns(shard: Shard) -> Iterator[tuple[str, dict[str, Any]]]:
    """The file's own columns, with the federation's coarse histogram of each."""
    checked, schema = _checked(shard), shard.plan.schema
    for name, agreed in zip(schema.columns, schema.encoder.get("coarse", ()), strict=False):
        if column_key(name) in checked and not (agreed.get("origin") or agreed.get("answers")):
            yield name, agreed


def _checked(shard: Shard) -> set[str]:
    roles = shard.population.dataset.roles
    own = set(map(column_key, (*roles.columns, *roles.attributes)))
    return own - set(map(column_key, roles.accept))


def _rows(shard: Shard) -> float:
    """The federation's rows, as far as its fullest histogram shows them."""
    return max(sum(agreed["counts"]) for agreed in shard.plan.schema.encoder["coarse"])


def _one_cell_a_unit(shard: Shard, name: str) -> np.ndarray:
    """Each protected unit's first filled training cell."""
    rows = shard.rows(Split.TRAIN)
    cells = shard.population.rows.take(rows)[column_key(name)]
    filled = cells["kind"] != Kind.BLANK
    _, firsts = np.unique(shard.units(rows)[filled], return_index=True)
    return cells[filled][firsts]


def _remedy(name: str, how: str = "") -> str:
    # Postcodes are numbers at a site where none begins with 0, and accepting that would not help.
    codes = f' give the run "data.categories={name}" if it holds codes,' if "text" in how else ""
    return f'correct it,{codes} or accept the difference with "data.accept={name}"'
