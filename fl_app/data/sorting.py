"""Regrouping more rows than memory holds, by way of a temporary file."""

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from tempfile import TemporaryFile

import numpy as np
import pandas as pd


def regrouped(
    frames: Iterable[pd.DataFrame], pile_of: Callable[[pd.DataFrame], np.ndarray], rows: int
) -> Iterator[pd.DataFrame]:
    """Whole piles in ascending order, about `rows` rows at a time, each lot sorted by its index."""
    places, total = defaultdict(list), 0
    with TemporaryFile() as file:  # it has no name, so nobody else can have written the pickles
        for frame in frames:
            total += len(frame)
            for pile, part in frame.groupby(pile_of(frame)):
                places[pile].append(file.tell())
                pickle.dump(part, file)
        for lot in np.array_split(sorted(places), min(len(places), math.ceil(total / rows))):
            parts = []
            for place in (place for pile in lot for place in places[pile]):
                file.seek(place)
                parts.append(pickle.load(file))
            yield pd.concat(parts).sort_index()
