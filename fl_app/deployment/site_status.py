"""A deployment as one site sees it: its policy, its budget, its runs and its model."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_app.deployment import kits
from fl_app.errors import UserError
from fl_app.runtimes import latest_facts

if TYPE_CHECKING:
    from fl_app.node.site.policy import Site

_STOP_SECONDS = 60
_NOT_POLICY = {"format", "name", "server", "folder", "data"}


def site_of(kit: Path) -> "Site":
    """With the config of the running site, or else of site.toml."""
    from fl_app.node.site.policy import Site  # it loads the models, which `stop` does not need

    config = _facts(kit).get("config") if kits.is_running(kit) else None
    if not config:
        config = {"data.path": "?"} | kits.node_config(kit)  # no file is read here
    return Site.from_config(config, 0)


def liveness(kit: Path) -> dict[str, Any]:
    """Whether the site is `running`, and any `trouble` that it has with its server."""
    running = kits.is_running(kit)
    return {"running": running, "trouble": _facts(kit).get("trouble") if running else None}


def status(kit: Path) -> dict[str, Any]:
    """All that `fl-app status --json` prints at a site."""
    from fl_app.node.site import approvals, balance, promotions

    site, live = site_of(kit), liveness(kit)
    waiting = approvals.waiting(site.folder)
    current = _facts(kit).get("run") if live["running"] else None
    decisions = promotions.decisions(site.folder)
    in_use = promotions.current_run(site.folder)
    latest = site.folder / promotions.LATEST
    model = latest if latest.exists() else in_use  # an upgraded kit gets its link when it starts
    since = [one for one in decisions if one.promoted and in_use and one.run == in_use.name]
    return {
        "role": "site",
        "name": site.name,
        "server": site.server,
        **live,
        "policy": site.model_dump(mode="json", exclude=_NOT_POLICY),
        "budget": balance.balance(site).model_dump(mode="json"),
        "pending": [waiting.model_dump(mode="json")] if waiting else [],
        "approvals": [past.model_dump(mode="json") for past in approvals.history(site.folder)],
        "runs": [_describe(folder, current) for folder in sorted(site.folder.glob("runs/*/"))],
        "model": str(model) if model else None,
        "model_run": in_use.name if in_use else None,
        "model_since": since[-1].time.isoformat() if since else None,
        "model_reason": since[-1].reason if since else None,
        "promotions": [decision.model_dump(mode="json") for decision in decisions],
    }


def stop(kit: Path) -> bool:
    """End the site's process. Returns whether it was running."""
    if not kits.is_running(kit):
        return False
    kits.request_stop(kit)
    deadline = time.monotonic() + _STOP_SECONDS
    while kits.is_running(kit):
        if time.monotonic() > deadline:
            raise UserError(f"The site of {kit} has not stopped within {_STOP_SECONDS} s.")
        time.sleep(0.1)
    return True


def _facts(kit: Path) -> dict[str, Any]:
    return latest_facts.read(latest_facts.of_site(kit / "state"))


def _describe(folder: Path, current: str | None) -> dict[str, Any]:
    has_model = (folder / "model").is_dir()
    ending = latest_facts.read(folder / "outcome.json")
    # A site that was down when a run ended has not heard how.
    outcome = ending.get("outcome", "completed" if has_model else "unknown")
    starts = latest_facts.read(folder / "run.json").get("starts") or [{}]
    settings = starts[-1].get("settings", {})
    return {
        "run": folder.name,
        "status": "running" if folder.name == current else outcome,
        "task": settings.get("task", {}).get("name"),
        "dp": settings.get("dp", {}).get("name"),
        "model": has_model,
    }
