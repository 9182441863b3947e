"""The memory of earlier rows that a model needs to score a stream."""

from fl_app.inference.scorer import Scorer
from fl_app.jobs.journeys.case_history import CaseHistory
from fl_app.jobs.payments.features import has_history
from fl_app.jobs.payments.payment_history import PaymentHistory

History = PaymentHistory | CaseHistory


def history_for(scorer: Scorer) -> History | None:
    """An empty history, or None for a model that scores each row by itself."""
    if scorer.model.task.has_cases:
        return CaseHistory(scorer)
    return PaymentHistory(scorer) if has_history(scorer.roles) else None
