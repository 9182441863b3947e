"""The console without a kit: the results in a folder, and their reports."""

from pathlib import Path

from fastapi import FastAPI, HTTPException, Response

from fl_app.console.layout import Layout, Tab
from fl_app.reports.dispatch import page_of
from fl_app.reports.listing import results_in


def add_pages(app: FastAPI, outputs: Path) -> Layout:
    """Only a folder that the list holds can be opened."""
    layout = Layout("Results", lambda: [Tab("All results", "/")])

    @app.get("/")
    def results() -> Response:
        return layout.show("results.html", "/", results=results_in(outputs), outputs=outputs)

    @app.get("/report")
    def report(of: str = "") -> Response:
        if of not in {result.name for result in results_in(outputs)}:
            raise HTTPException(404)
        return layout.show("result.html", "/", page=page_of(outputs / of), folder=outputs / of)

    return layout
