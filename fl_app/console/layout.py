"""The frame that all of the console's pages share."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import jinja2
from fastapi.responses import HTMLResponse, RedirectResponse

from fl_app.console.access import ROOT
from fl_app.reports.page import templates
from fl_app.studies.wording import counted, listed


class Tab(NamedTuple):
    """A link at the top of every page."""

    name: str
    address: str
    calls: bool = False  # whether something waits there for the reader


@dataclass(frozen=True)
class Layout:
    """One console's name and tabs."""

    name: str
    tabs: Callable[[], list[Tab]]

    def show(self, template: str, tab: str, /, **values: Any) -> HTMLResponse:
        """A page below the tab with this address."""
        frame = {"console": self.name, "tabs": self.tabs(), "tab": tab}
        html = _TEMPLATES.get_template(template).render(frame | values)
        return HTMLResponse(html.encode(errors="replace"))

    def problem(self, code: int, title: str, text: str) -> HTMLResponse:
        """A page without tabs, since they may be what cannot be read."""
        response = Layout(self.name, list).show("problem.html", "", title=title, problem=text)
        response.status_code = code
        return response


def go_to(address: str) -> RedirectResponse:
    """The answer to a change, so that reloading the page does not repeat it."""
    return RedirectResponse(ROOT + address, 303)


def _quoted(path: object) -> str:
    """For a command that the reader may copy."""
    return shlex.quote(str(path))


def _moment(time: datetime | str) -> str:
    if isinstance(time, str):
        time = datetime.fromisoformat(time)
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


_TEMPLATES = templates(jinja2.PackageLoader("fl_app.console"))
_TEMPLATES.globals["root"] = ROOT
_TEMPLATES.filters.update(counted=counted, listed=listed, moment=_moment, quoted=_quoted)
