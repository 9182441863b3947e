"""Where a population's rows come from, so that two readings of a file can be matched."""

import numpy as np

from fl_app.tasks.population import Population

_POSITION_BITS = 40


def origins(population: Population) -> np.ndarray:
    """(rows,) numbers that say in which file each row stands, and where."""
    places = population.places(np.arange(len(population.rows)))
    starts = [span.start for span in population.dataset.files.values()]
    files = np.searchsorted(starts, places, side="right")
    return (files << _POSITION_BITS) + population.rows.positions


def times_of(population: Population) -> np.ndarray | None:
    """(rows,) each row's `data.time`, if there is one."""
    times = population.dataset.times
    places = population.places(np.arange(len(population.rows)))
    return None if times is None else times[places]
