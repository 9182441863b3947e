"""fl-app status [KIT] [--json] [show=columns] [record=FILE]

At the server: the sites, who is online, and each run with its round and whom it waits for. At a
site: its policy, the budget left, what awaits approval, its past runs, and which model
is current, since when and why.
At the server, show=columns gives the latest run's columns as the agreed counts show them. At a
site, record= writes every approval, promotion and release to a CSV file, for an auditor.
Without KIT it is the kit in this folder, or else the server that was last started here.

  fl-app status
  fl-app status kits/alder --json
"""

import json
from pathlib import Path
from typing import Any

from fl_app.commands import terminal
from fl_app.commands.arguments import KitTarget, parse_kit, path_of
from fl_app.errors import UserError

_RUNS_SHOWN = 10


def main(arguments: list[str]) -> None:
    """Show the status of a server's or a site's kit."""
    target = parse_kit(arguments, ["show", "record"])
    if target.role == "server" and target.options == {"show": "columns"}:
        _show_columns(target)
    elif target.role == "site" and target.options.keys() == {"record"}:
        _write_record(target.kit, path_of(target.options["record"]))
    elif target.options:
        raise UserError("A server's status takes only show=columns, and a site's only record=FILE.")
    else:
        _show_status(target)


def _show_columns(target: KitTarget) -> None:
    from fl_app.deployment import server_status
    from fl_app.server.agreed_columns import HEADER, agreed_columns

    folder = server_status.latest_folder(server_status.status(target.kit))
    if not folder:
        raise UserError("No run has agreed on its columns yet; start one with fl-app train.")
    columns = agreed_columns(folder)
    if target.as_json:
        print(json.dumps([column._asdict() for column in columns], indent=2))
    else:
        terminal.show_table(columns, HEADER)


def _write_record(kit: Path, file: Path) -> None:
    from fl_app.deployment.site_status import site_of
    from fl_app.folder import write_atomically
    from fl_app.node.site import audit_record

    if file.exists():
        raise UserError(f"{file} already exists; give record= a new file.")
    write_atomically(file, audit_record.as_csv(site_of(kit).folder))
    terminal.say(f"Record: {file}")


def _show_status(target: KitTarget) -> None:
    if target.role == "server":
        from fl_app.deployment.server_status import status

        show = _show_server
    else:
        from fl_app.deployment.site_status import status

        show = _show_site
    found = status(target.kit)
    if target.as_json:
        print(json.dumps(found, indent=2))
    else:
        show(found)


def _show_server(status: dict[str, Any]) -> None:
    terminal.say(f"The server at {status['address']} is {_running(status)}.")
    print()
    sites = [(site["name"], "online" if site["online"] else "offline") for site in status["sites"]]
    terminal.show_table(sites, ["site", "status"])
    for run in status["runs"]:
        print()
        rows = {"run": run["folder"] or run["id"], "status": run["status"]}
        if run["round"] is not None:
            rows["round"] = f"{run['round']} of {run['rounds']}"
        if run["waiting_for"]:
            rows["waiting for"] = ", ".join(run["waiting_for"])
        if run["unapproved"]:
            rows["not approved by"] = ", ".join(run["unapproved"])
        if run["model_at"] is not None:
            rows["model at"] = ", ".join(run["model_at"]) or "no site"
        if run["error"]:
            rows["error"] = run["error"]
        terminal.show_table(rows.items())


def _show_site(status: dict[str, Any]) -> None:
    terminal.say(f"The site {status['name']} of {status['server']} is {_running(status)}.")
    if status["trouble"]:
        terminal.say(status["trouble"])
    print()
    policy = [
        f"{key.replace('_', '-')}={json.dumps(value)}" for key, value in status["policy"].items()
    ]
    rows = {
        "policy": " ".join(policy),
        "budget": _budget(status["budget"]),
    }
    rows |= _model(status)
    if status["budget"]["runs_without_dp"]:
        exposed = _runs(status["budget"]["runs_without_dp"], "run")
        rows["without dp"] = f"{exposed}, which no budget covers"
    for waiting in status["pending"]:
        rows["waiting"] = f"for its owner, because {waiting['reason']}; see fl-app approve"
    terminal.show_table(rows.items())
    runs = [
        (run["run"], run["task"], run["dp"], run["status"], "yes" if run["model"] else "no")
        for run in status["runs"][-_RUNS_SHOWN:]
    ]
    if runs:
        print()
        terminal.show_table(runs, ["run", "task", "dp", "status", "model"])


def _model(status: dict[str, Any]) -> dict[str, str]:
    """The current model, and what the owner should know of the latest run's."""
    rows = {"model": "none"}
    if status["model"]:
        rows["model"] = f"{status['model']} (run {status['model_run']})"
    if status["model_since"]:
        rows["since"] = f"{status['model_since']}, as {status['model_reason']}"
    for last in status["promotions"][-1:]:
        if not last["promoted"]:
            rows["withheld"] = f"run {last['run']}, as {last['reason']}; see fl-app promote"
        if last["notices"]:
            rows["notice"] = " ".join(last["notices"])
    return rows


def _budget(budget: dict[str, Any]) -> str:
    text = f"{_runs(budget['runs_left'], 'default run')} left"
    if budget["calendar"]:
        text += " for this month's rows, and each new month has a budget of its own"
    spent = [f"epsilon {value:.3g} under dp={unit}" for unit, value in budget["spent"].items()]
    text += f"; spent {' and '.join(spent) or 'nothing'}"
    if budget["calendar"]:
        text += " in the most used month"
    return f"{text}; the limit is {budget['limit']:g}"


def _runs(count: int, name: str) -> str:
    return f"{count} {name}" if count == 1 else f"{count} {name}s"


def _running(status: dict[str, Any]) -> str:
    return "running" if status["running"] else "not running"
