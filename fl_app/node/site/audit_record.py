"""All that was approved, promoted and released at a site, as one list for an auditor.

It holds nothing from the site's rows, and so leaves out the text of a failure.
"""

import io
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fl_app.data.writing import write_csv
from fl_app.log import printable
from fl_app.node.site import approvals, promotions
from fl_app.node.site.run_records import RELEASES

RELEASED = "answer released"


class Entry(NamedTuple):
    """One line of the record."""

    time: datetime
    event: str
    run: str  # empty for an approval, which can hold for many
    summary: str
    details: tuple[str, ...] = ()


def entries(folder: Path) -> list[Entry]:
    """From a site's folder, the oldest first."""
    found = [_answer(approval) for approval in approvals.history(folder)]
    for run in sorted(folder.glob("runs/*/")):
        if (run / "run.json").exists():
            found.append(_beginning(run))
        found += _releases(run)
    found += map(_decision, promotions.decisions(folder))
    return sorted(found, key=lambda entry: entry.time)


def as_csv(folder: Path) -> bytes:
    """The `entries`, with times in UTC. No cell runs as a formula."""
    rows = []
    for entry in entries(folder):
        cells = entry.event, entry.run, entry.summary, "; ".join(entry.details)
        rows.append([entry.time.astimezone(UTC).isoformat(), *map(printable, cells)])
    content = io.BytesIO()
    write_csv(pd.DataFrame(rows, columns=Entry._fields, dtype=object), content)
    return content.getvalue()


def _answer(approval: approvals.Approval) -> Entry:
    review = approval.review
    details = [f"id: {review.id}"]
    details += [f"{change.subject}: {change.text}" for change in review.public]
    details += [f"site {change.subject}: {change.text}" for change in review.roster]
    if review.roster_code:
        details.append(f"the roster's code: {review.roster_code}")
    details += review.guarantee
    details += [f"{name}: {value}" for name, value in review.settings]
    event = "declined" if approval.declined else "approved"
    summary = f"The site had waited, because {review.reason}."
    return Entry(approval.time, event, "", summary, tuple(details))


def _beginning(run: Path) -> Entry:
    starts = json.loads((run / "run.json").read_bytes())["starts"]
    dp, task = starts[0]["settings"]["dp"], starts[0]["settings"]["task"]["name"]
    privacy = "WITHOUT differential privacy. Its answers are exact, and are not listed"
    if dp["name"] != "none":
        privacy = f"with differential privacy (dp={dp['name']}) at epsilon {dp['epsilon']:g}"
    codes = dict.fromkeys(f"code: {start['code']}" for start in starts)  # it may resume upgraded
    time = datetime.fromisoformat(starts[0]["time"])
    return Entry(time, "run began", run.name, f"Task {task}, {privacy}.", tuple(codes))


def _releases(run: Path) -> list[Entry]:
    path = run / RELEASES
    text = path.read_text() if path.exists() else ""
    found = []
    for line in text.split("\n")[:-1]:  # the site may be writing the last one
        release = json.loads(line)
        summary = "{query}: {numbers:,} numbers, with noise of deviation {noise:.4g}"
        time = datetime.fromisoformat(release["time"])
        found.append(Entry(time, RELEASED, run.name, summary.format(**release)))
    return found


def _decision(decision: promotions.Decision) -> Entry:
    event = "model promoted" if decision.promoted else "model withheld"
    details = [f"decided by the {decision.by}", *decision.notices]
    if decision.previous:
        details.append(f"current until then: {decision.previous}")
    summary = f"The reason: {decision.reason}."
    return Entry(decision.time, event, decision.run, summary, tuple(details))
