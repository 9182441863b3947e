"""The model in use today, of which `data.baseline` holds a score for each row."""

import numpy as np


def baseline_logits(scores: np.ndarray) -> np.ndarray:
    """(N, 2) logits that order the rows as the scores (N,) do, whatever their scale.

    A row without a score ranks lowest, since the model in use raised no alert for it.
    """
    filled = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
    _, levels, counts = np.unique(filled, return_inverse=True, return_counts=True)
    share_below = (counts.cumsum() - counts / 2) / len(scores)
    margins = np.log(share_below / (1 - share_below))[levels]
    return np.column_stack([np.zeros(len(scores)), margins])
