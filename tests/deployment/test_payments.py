"""Shared risk from kits: three banks train, one scores its new payments, and all refresh."""

import shutil

import pandas as pd
import pytest

from fl_app.data.transactions import transactions
from fl_app.inference.saved_model import ModelSpec
from fl_app.jobs.payments.risk_table import RiskTable
from fl_app.runtimes.services import free_port

pytestmark = pytest.mark.deploy

NAMES = ["alder", "birch", "cedar"]
ROLES = [
    *("data.label=fraud", "data.time=time", "data.entity=card", "data.amount=amount"),
    *("data.counterparty=merchant", "data.label_delay=3d"),
]


def test_shared_risk_is_gathered_and_refreshed_from_kits(network):
    export = transactions(12_000)
    is_later = export["time"] >= "2024-04-15"
    server = network.machine("server")
    parties = f"server={server.address}:{free_port()}", f"sites={','.join(NAMES)}"
    server.run("fl-app", "provision", *parties, *ROLES, "share_risk=merchant", "require-dp=false")
    server.start("kits/server/start").expect("Sites can connect")
    banks, sites = {name: network.machine(name) for name in NAMES}, []
    for name, bank in banks.items():
        shutil.move(server.folder / "kits" / name, bank.folder / "kit")
        own = export[(export["bank"] == name) & ~is_later].drop(columns="bank")
        own.to_csv(bank.folder / "own.csv", index=False)
        sites.append(bank.start("kit/start", "own.csv"))
    for site in sites:
        site.expect("waits for runs")

    run = "runtime=deployment", "dp=none", "share_risk=true", "rounds=10", "output=run"
    assert "fraud value caught" in server.run("fl-app", "train", *run)
    for site in sites:
        site.expect("alert from p =")
    birch = banks["birch"]
    new = export[(export["bank"] == "birch") & is_later].drop(columns=["bank", "fraud"])
    new.to_csv(birch.folder / "new.csv", index=False)
    predict = "fl-app", "predict", "run=kit/latest", "input=new.csv", "history=own.csv"
    assert "stale" in birch.run(*predict, "output=before.csv")

    for name, bank in banks.items():
        own = export[export["bank"] == name].drop(columns="bank")
        own.to_csv(bank.folder / "own.csv", index=False)
    server.run("fl-app", "refresh", "run=run")
    assert "stale" not in birch.run(*predict, "output=after.csv")
    assert pd.read_csv(birch.folder / "after.csv")["p_1"].notna().all()
    folders = [server.folder / "run", *(bank.folder / "kit" / "latest" for bank in banks.values())]
    assert {
        RiskTable.of_schema(ModelSpec.load(folder / "model").agreed).end for folder in folders
    } == {"2024-04-27"}
