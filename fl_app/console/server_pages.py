"""The console at the server: the sites, the runs as they go, and the agreed columns."""

from pathlib import Path
from urllib.parse import quote

from fastapi import FastAPI, HTTPException, Response

from fl_app.config.settings import read_config
from fl_app.console.layout import Layout, Tab, go_to
from fl_app.deployment import kits, server_status
from fl_app.reports.charts import learning_chart
from fl_app.reports.dispatch import page_of
from fl_app.reports.page import Section
from fl_app.server.agreed_columns import HEADER, agreed_columns
from fl_app.server.checkpoint import load_checkpoint

_CURVES = ("auc", "loss", "accuracy", "mae")  # the first two of these that a run has are drawn


def add_pages(app: FastAPI, kit: Path) -> Layout:
    """No page asks anything of a site."""
    tabs = [Tab("Sites and runs", "/"), Tab("Columns", "/columns")]
    layout = Layout(f"Server {kits.read_config(kit, 'server')['address']}", lambda: tabs)

    @app.get("/")
    def federation() -> Response:
        return layout.show("federation.html", "/", status=server_status.status(kit), kit=kit)

    @app.get("/runs/{id}")
    def one_run(id: str) -> Response:
        status = server_status.status(kit)
        runs = {run["id"]: run for run in [*status["earlier_runs"], *status["runs"]]}
        if id not in runs:
            raise HTTPException(404)
        run = runs[id]
        if not server_status.has_agreed(run):
            return layout.show("run.html", "/", run=run)
        folder = Path(run["folder"])
        if run["status"] == "completed" and (folder / "result.json").exists():
            return layout.show("result.html", "/", page=page_of(folder), folder=folder)
        about = {"has_agreed": True, "is_private": _is_private(folder)}
        return layout.show("run.html", "/", run=run, **about, curves=_curves(folder))

    @app.post("/stop/{id}")
    def stop(id: str) -> Response:
        server_status.stop(kit, id=id)
        return go_to(f"/runs/{quote(id)}")

    @app.get("/columns")
    def columns() -> Response:
        folder = server_status.latest_folder(server_status.status(kit))
        if not folder:
            return layout.show("columns.html", "/columns")
        about = {"folder": folder, "is_private": _is_private(folder), "header": HEADER}
        return layout.show("columns.html", "/columns", **about, columns=agreed_columns(folder))

    return layout


def _is_private(folder: Path) -> bool:
    return read_config(folder)["dp"]["name"] != "none"


def _curves(folder: Path) -> Section:
    """Up to the run's latest checkpoint."""
    history = load_checkpoint(folder)[1].history
    curves = {name: [row.get(f"validation_{name}") for row in history] for name in _CURVES}
    known = [name for name, values in curves.items() if set(values) - {None}]
    charts = [learning_chart(name, {"federated": [curves[name]]}, "") for name in known[:2]]
    return Section("Curves", charts)
