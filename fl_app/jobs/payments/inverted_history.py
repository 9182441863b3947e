"""Models of release 0.2.0 whose history counted the other class than their scores are for.

That release counted the rarer of two classes as frauds, even where the two were about level and
the model's positive class was the other. Its models do not say which class they counted.
"""

from dataclasses import replace

import numpy as np

from fl_app.data.cells import cells_of
from fl_app.data.labels import is_yes_or_no
from fl_app.errors import UserError
from fl_app.inference.importance import drawn_rows
from fl_app.inference.saved_model import Model
from fl_app.targets.class_scores import chance

_CLEAR_MINORITY = 0.4  # a positive class with a smaller share was surely the rarer one
_CLEAR_FALL = 0.25  # in log-odds


def refuse_inverted_history(model: Model) -> None:
    """Such a model has learnt that a counterparty's frauds speak against the positive class."""
    roles, schema = model.spec.roles, model.spec.agreed
    if not roles.counterparty or roles.positive or is_yes_or_no(schema.classes):
        return
    usual = model.spec.usual_scores
    if usual and usual.cuts and chance(usual.cuts).mean() < _CLEAR_MINORITY:
        return
    if _effect_of_frauds(model) < -_CLEAR_FALL:
        negative, positive = schema.classes
        raise UserError(
            f'This model scores "{positive}", but was trained with a history that counted '
            f'"{negative}", so it would rank rows the wrong way round. Train it again, with '
            f"data.positive={negative} if that is the class to alert on."
        )


def _effect_of_frauds(model: Model) -> float:
    """How far the log-odds rise, on average, from a low fraud rate to a high one."""
    rows = drawn_rows(model.spec.agreed)
    if rows is None:
        return 0.0
    rates = [key for key in rows.inputs if ": fraud rate in " in key]
    margins = []
    for rate in (0.1, 0.9):
        cells = cells_of(np.full(len(rows), rate))
        logits = model.logits(replace(rows, inputs=rows.inputs | dict.fromkeys(rates, cells)))
        margins.append(np.mean(logits[:, 1] - logits[:, 0]))
    return float(margins[1] - margins[0])
