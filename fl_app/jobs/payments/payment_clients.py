"""The payments on this machine, each with the client that sees it."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fl_app.config.data import Data
from fl_app.data.labels import class_indices, is_yes_or_no
from fl_app.errors import UserError
from fl_app.jobs.payments.windows import Payments


def mark_frauds(
    payments: Payments,
    labelled: np.ndarray,
    labels: pd.Categorical,
    classes: tuple[str, ...],
    roles: Data,
) -> Payments:
    """The payments with `frauds` filled in from the `labels` of those at the places `labelled`."""
    classes = roles.classes or classes
    indices = class_indices(labels, classes)
    counts = np.bincount(indices[indices >= 0], minlength=len(classes))
    frauds = np.zeros(len(payments), bool)
    if roles.positive:
        frauds[labelled] = class_indices(labels, [roles.positive]) == 0
    elif is_yes_or_no(classes):
        frauds[labelled] = class_indices(labels, ["1"]) == 0
    elif len(classes) == 2:
        frauds[labelled] = indices == counts.argmin()
    elif len(classes) > 2:
        raise UserError(
            f"data.counterparty counts frauds, but the label has {len(classes)} classes; "
            "map them to two with data.relabel."
        )
    return replace(payments, frauds=frauds)


def deal_payments(
    payments: Payments, labelled: np.ndarray, owners: np.ndarray, clients: int, cut: bool
) -> Payments:
    """The payments with client numbers as `owners`, given those of the `labelled` ones.

    A payment without a label goes with its client's others or, in a `cut` of ours, its entity's.
    """
    dealt = np.zeros(len(payments), np.int64)
    if clients > 1:
        units, distinct = pd.factorize(payments.entities if cut else payments.owners)
        owner_of_unit = np.full(len(distinct), clients)
        owner_of_unit[units[labelled]] = owners
        dealt = owner_of_unit[units]
        dealt[labelled] = owners
    return replace(payments, owners=dealt.astype(np.uint64))
