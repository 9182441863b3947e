"""The console at a site: approvals, the budget, the models and the record."""

from collections import Counter
from pathlib import Path

from fastapi import FastAPI, HTTPException, Response

from fl_app.console.layout import Layout, Tab, go_to
from fl_app.deployment import site_status
from fl_app.errors import UserError
from fl_app.node.site import approvals, audit_record, balance, promotions
from fl_app.reports import scorecard_report
from fl_app.reports.dispatch import page_of

_ENTRIES_SHOWN = 200


def add_pages(app: FastAPI, kit: Path) -> Layout:
    """The site's config is read for each request, since the site may start with another."""

    def folder() -> Path:
        return site_status.site_of(kit).folder

    def tabs() -> list[Tab]:
        return [
            Tab("Approval", "/", calls=bool(approvals.waiting(folder()))),
            Tab("Budget", "/budget"),
            Tab("Models", "/models"),
            Tab("Record", "/record"),
        ]

    layout = Layout(f"Site {site_status.site_of(kit).name}", tabs)

    @app.get("/")
    def approval() -> Response:
        site = site_status.site_of(kit)
        waiting = approvals.waiting(site.folder)
        review = waiting or approvals.declined(site.folder)
        about = {"site": site, "kit": kit, "answers": approvals.history(site.folder)}
        if not review:
            return layout.show("nothing_waits.html", "/", **about, **site_status.liveness(kit))
        about |= {"review": review, "waits": bool(waiting), "budget": balance.balance(site)}
        return layout.show("review.html", "/", **about)

    @app.post("/approve/{id}")
    def approve(id: str) -> Response:
        approvals.approve(folder(), id)
        return go_to("/")

    @app.post("/decline/{id}")
    def decline(id: str) -> Response:
        approvals.decline(folder(), id)
        return go_to("/")

    @app.get("/budget")
    def budget() -> Response:
        return layout.show(
            "budget.html", "/budget", budget=balance.balance(site_status.site_of(kit))
        )

    @app.get("/models")
    def models() -> Response:
        status, runs = site_status.status(kit), folder() / "runs"
        cards = {run["run"]: scorecard_report.read(runs / run["run"]) for run in status["runs"]}
        standings = {run: scorecard_report.standing(card) for run, card in cards.items() if card}
        return layout.show("models.html", "/models", status=status, standings=standings)

    @app.get("/models/{run}")
    def model(run: str) -> Response:
        runs = {path.name: path for path in folder().glob("runs/*/")}
        if run not in runs:
            raise HTTPException(404)
        if not (runs[run] / "card.json").exists():
            raise UserError(f"Run {run} has no model card; it is unfinished, or of release 0.1.0.")
        decisions = [one for one in promotions.decisions(folder()) if one.run == run]
        about = {"run": run, "is_current": promotions.current_run(folder()) == runs[run]}
        page = page_of(runs[run])
        return layout.show("model.html", "/models", **about, page=page, decisions=decisions)

    @app.post("/promote/{run}")
    def promote(run: str) -> Response:
        promotions.promote(folder(), run)
        return go_to("/models")

    @app.get("/record")
    def record() -> Response:
        entries = audit_record.entries(folder())
        released = Counter(one.run for one in entries if one.event == audit_record.RELEASED)
        others = [one for one in reversed(entries) if one.event != audit_record.RELEASED]
        shown = {"entries": others[:_ENTRIES_SHOWN], "is_cut": len(others) > _ENTRIES_SHOWN}
        return layout.show("record.html", "/record", **shown, released=released)

    @app.get("/record.csv")
    def download() -> Response:
        headers = {"Content-Disposition": 'attachment; filename="record.csv"'}
        return Response(audit_record.as_csv(folder()), headers=headers, media_type="text/csv")

    return layout
