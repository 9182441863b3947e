"""A report as plain values, and its one self-contained HTML file."""

import base64
import io
import math
import os
import shlex
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from fl_app.folder import write_atomically
from fl_app.log import printable

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9", "#555f6b")
GREY = "#8a939e"
_LONGEST_LABEL = 24
_LEGEND_CHARACTERS = 52  # in one line
_LEGEND_LINE_INCHES = 0.18
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a "$" in a user's name is a dollar
    "svg.fonttype": "none",  # text stays text, drawn by the browser in any script
    "svg.hashsalt": "fl-app",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": "#1d2733",
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.edgecolor": "#b8c0c9",
    "axes.labelcolor": "#4a5563",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff2",
    "xtick.color": "#b8c0c9",
    "ytick.color": "#b8c0c9",
    "xtick.labelcolor": "#4a5563",
    "ytick.labelcolor": "#4a5563",
    "lines.linewidth": 1.7,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


@dataclass(frozen=True)
class Table:
    """The first column names the rows. Without a header, it is a list of facts."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""


@dataclass
class Chart:
    """A picture with its title and caption. `chart` makes one."""

    title: str
    caption: str
    figure: Figure = field(repr=False)
    axes: Axes = field(repr=False)
    wide: bool = False  # whether it has a row to itself and keeps its own size
    svg: str = field(default="", repr=False)

    @property
    def address(self) -> str:
        """The picture as a `data:` address, so that the page needs no other file."""
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg.encode()).decode()

    def _repr_png_(self) -> bytes:
        """For notebooks, some of whose viewers show no SVG."""
        with _styled():
            self.axes.set_title(self.title, loc="left", fontsize=10)
            ConstrainedLayoutEngine().execute(self.figure)
            png = io.BytesIO()
            self.figure.savefig(png, format="png", dpi=120)
        return png.getvalue()


Block = str | Table | Chart


@dataclass(frozen=True)
class Section:
    """Texts are paragraphs, and neighbouring charts stand side by side where there is room."""

    title: str
    blocks: Sequence[Block]
    folded: bool = False  # whether the reader must open it


@dataclass(frozen=True)
class Page:
    """A whole report."""

    title: str
    subtitle: str
    verdict: Sequence[str]  # a headline, then the sentences that support it
    sections: Sequence[Section]
    command: str  # that reproduces it, if there is one

    @property
    def charts(self) -> dict[str, Chart]:
        """The charts of all sections, by title."""
        blocks = (block for section in self.sections for block in section.blocks)
        return {block.title: block for block in blocks if isinstance(block, Chart)}

    def write(self, folder: Path) -> Path:
        """Write report.html in the folder."""
        html = templates().get_template("page.html").render(page=self)
        write_atomically(folder / "report.html", html.encode(errors="replace"))
        return folder / "report.html"


def templates(*others: jinja2.BaseLoader) -> jinja2.Environment:
    """The reports' templates and any `others`. Whatever they are given is shown as text."""
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader("fl_app.reports", ""), *others]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )


def _shown(value: object) -> object:
    is_from_macro = hasattr(value, "__html__")
    return value if is_from_macro else printable(str(value))


@contextmanager
def chart(
    title: str, caption: str = "", height: float = 3.0, width: float | None = None
) -> Iterator[Chart]:
    """Draw on `.axes` inside the block. Lines that have a label get a legend below the axes."""
    with _styled():
        figure = Figure((width or 4.4, height))
        drawn = Chart(title, caption, figure, figure.subplots(), wide=width is not None)
        yield drawn
        _add_legend(drawn)
        ConstrainedLayoutEngine().execute(figure)  # as a layout engine it would draw twice
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        drawn.svg = svg.getvalue()


def _add_legend(drawn: Chart) -> None:
    handles, names = drawn.axes.get_legend_handles_labels()
    if not handles:
        return
    names_that_fit = _LEGEND_CHARACTERS // max(map(len, names))
    columns = min(3, max(1, names_that_fit))
    lines = math.ceil(len(names) / columns)
    drawn.figure.legend(handles, names, loc="outside lower center", ncols=columns)
    drawn.figure.set_figheight(drawn.figure.get_figheight() + _LEGEND_LINE_INCHES * lines)


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def label(name: object, longest: int = _LONGEST_LABEL) -> str:
    """A user's name as a chart can show it."""
    text = printable(str(name)).encode(errors="replace").decode()
    text = text.translate({0xFFFE: " ", 0xFFFF: " "})  # which XML forbids
    if len(text) > longest:  # names often differ only in how they end
        head = longest // 2
        tail = longest - head - 1
        text = f"{text[:head]}…{text[-tail:]}"
    # A legend leaves out a name that starts with an underscore.
    return f" {text}" if text.startswith("_") else text


def command(name: str, arguments: Iterable[str]) -> str:
    """The shell command that repeats a result, in a new folder."""
    kept = [argument for argument in arguments if not argument.startswith("output=")]
    return " ".join(["fl-app", name, *map(_quoted, kept)])


def _quoted(argument: str) -> str:
    """A tab or a line break, which a page cannot show, is spelled out for the shell."""
    if printable(argument) == argument:
        return shlex.quote(argument)
    escaped = os.fsencode(argument).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + escaped.replace("'", r"\'") + "'"
