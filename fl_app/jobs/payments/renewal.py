"""Giving saved models a newer table of shared risk."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.jobs.payments.risk_table import RiskTable


def renew_risk(run: Path, risk: RiskTable, trusted: Collection[str]) -> int:
    """Put the table into each model below a run's folder that uses it, and say how many do."""
    renewed = 0
    for folder in sorted(path.parent for path in run.rglob("model/schema.json")):
        schema = ModelSpec.load(folder).agreed
        if schema.risk and schema.risk.names == risk.names:
            model = Model.load(folder, trusted=trusted)
            replace(model, spec=model.spec.but(agreed=schema.but(risk=risk))).save(folder)
            renewed += 1
    return renewed
