"""The export of a model of payments. The caller works out the features of their history."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fl_app.config.fields import seconds
from fl_app.data.cells import Kind
from fl_app.data.columns import column_key
from fl_app.export.module_graphs import Features
from fl_app.export.table_export import TableExport
from fl_app.inference.saved_model import Model
from fl_app.jobs.payments.features import has_history
from fl_app.jobs.payments.risk_table import RiskTable

_IDENTIFIERS = 8  # so few that each generated payment has a history
_FRAUD_SHARE = 0.2


class PaymentExport(TableExport):
    """Each feature of history is an input under its name."""

    def features(self, part: Model) -> Features:
        bound = self.model.spec.agreed.terms.get("bound") or part.spec.agreed.terms.get("bound")
        if not bound:
            return super().features(part)
        # As `with_rising_ratio`, so that the ratio's definition is the same for every model.
        numbers, places = self.cells.numbers, self.cells.number_places
        is_ratio = (
            np.arange(len(places) + 1) == places[column_key(bound["features"][-1]), Kind.NUMBER]
        )
        is_refund = numbers.take([places[bound["column"], Kind.NUMBER]]) < 0
        sizes = numbers.apply("Abs")
        numbers = self.graph.value(is_ratio).where(is_refund.where(sizes * -1, sizes), numbers)
        return self.cell_features(part, replace(self.cells, numbers=numbers))

    def generated_rows(self, random: np.random.Generator, count: int) -> pd.DataFrame:
        rows, roles = super().generated_rows(random, count), self.roles
        if not has_history(roles):
            return rows
        for name, letter in (roles.entity, "E"), (roles.counterparty, "C"):
            if name:
                rows[name] = [f"{letter}{n}" for n in random.integers(_IDENTIFIERS, size=count)]
        if roles.amount:
            rows[roles.amount] = random.lognormal(3.5, 1.2, count).round(2)
        if roles.label and self.model.spec.agreed.target.positive:
            is_fraud = random.random(count) < _FRAUD_SHARE
            rows[roles.label] = np.array(self.scorer.classes)[is_fraud.astype(int)]
        return rows

    def duties(self) -> list[str]:
        if not has_history(self.roles):
            return []
        return ["Work out the features of a payment's history as docs/export.md says."]

    def facts(self) -> dict[str, Any]:
        if not self.roles.counterparty:
            return {}
        facts: dict[str, Any] = {"label_delay_seconds": seconds(self.roles.label_delay)}
        risk = RiskTable.of_schema(self.model.spec.agreed)
        if risk:
            facts["shared_risk"] = {"bits": risk.bits, "since": risk.since, "until": risk.until}
        return facts

    def side_files(self) -> dict[str, bytes]:
        risk = RiskTable.of_schema(self.model.spec.agreed)
        if risk is None:
            return {}
        names = "counterparty", "day", "payments", "frauds"
        table = pd.DataFrame(dict(zip(names, risk.counts.entries(), strict=True)))
        return {"shared_risk.csv": table.to_csv(index=False).encode()}
