"""report.html for any folder of results, from its JSON and CSV files alone."""

import json
from importlib import import_module
from pathlib import Path

from fl_app.errors import UserError
from fl_app.reports.page import Page

# By the "kind" in result.json. Each module has `page(folder, result) -> Page`.
_PAGES = {
    "run": "fl_app.reports.run_report",
    "comparison": "fl_app.reports.compare_report",
    "sweep": "fl_app.reports.sweep_report",
    "audit": "fl_app.reports.audit.audit_report",
    "site": "fl_app.reports.card_report",
}


def page_of(folder: Path) -> Page:
    """The report of a run, a comparison, a sweep or an audit."""
    try:
        if (folder / "run.json").exists():  # a site's record of a run
            result = json.loads((folder / "card.json").read_bytes()) | {"kind": "site"}
        else:
            result = json.loads((folder / "result.json").read_bytes())
        module = _PAGES[result.get("kind", "run")]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{folder} has no readable result.json; give the folder of a finished run, "
            "comparison, sweep or audit."
        ) from None
    try:
        return import_module(module).page(folder, result)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"The results in {folder} are incomplete or damaged ({error}).") from error


def write_report(folder: Path) -> Path:
    """Write the folder's report.html."""
    return page_of(folder).write(folder)
