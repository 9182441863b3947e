"""History features against pandas, and training on millions of generated payments."""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import measure, show
from fl_app.config.data import Data
from fl_app.data.transactions import transactions
from fl_app.jobs.payments.features import entity_columns
from fl_app.jobs.payments.payment_columns import read_payments

ROLES = {"time": "time", "entity": "card", "amount": "amount", "counterparty": "merchant"}
SIZES = 500_000, 5_000_000


def main(scratch: Path, only: list[str]) -> None:
    """`only` holds other numbers of payments."""
    rows = []
    for size in list(map(int, only)) or SIZES:
        frame = transactions(size)
        path = scratch / f"{size}.parquet"
        frame.to_parquet(path)
        ours, theirs = _ours(frame), _pandas(frame)
        cards = frame["card"].nunique()
        del frame
        settings = [f"data.{role}={name}" for role, name in ROLES.items()]
        settings += [f"data.path={path}", "data.label=fraud", "data.client=bank"]
        settings += ["data.label_delay=3d", "rounds=100", "patience=null", f"output={path}.run"]
        cost = measure([sys.executable, "-m", "fl_app", "train", *settings])
        rows.append([size, cards, ours, theirs, cost.seconds, cost.cpu_seconds, cost.megabytes])
    header = ["payments", "cards", "card features, CPU s", "with pandas, CPU s"]
    show("Payments", [*header, "train, s", "CPU s", "peak MB"], rows)


def _ours(frame: pd.DataFrame) -> float:
    roles = Data(**ROLES).but(counterparty=None)
    started = time.process_time()
    payments = read_payments(frame, roles, np.zeros(len(frame), bool), "the payments")
    dict(entity_columns(payments, roles))
    return time.process_time() - started


def _pandas(frame: pd.DataFrame) -> float:
    """Only the counts and means, and without putting them back in the file's order."""
    started = time.process_time()
    cards = frame.set_index("time").groupby("card", observed=True)["amount"]
    for window in ("1h", "1D", "7D", "30D"):
        rolling = cards.rolling(window, closed="left")
        rolling.count(), rolling.mean()
    return time.process_time() - started
