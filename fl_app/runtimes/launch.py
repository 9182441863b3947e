"""One training run, in the runtime that its settings name."""

import json
from pathlib import Path
from typing import Any

from fl_app.config.settings import Settings
from fl_app.errors import UserError
from fl_app.folder import with_folder


def launch(settings: Settings) -> tuple[Path, dict[str, Any]]:
    """The finished run's folder and its result.json."""
    settings = with_folder(settings)
    # Imported on demand: only the local runtime needs PyTorch in this process.
    if settings.runtime == "local":
        from fl_app.runtimes import local

        local.run(settings)
    elif settings.runtime == "simulation":
        from fl_app.runtimes import simulation

        simulation.run(settings)
    else:
        from fl_app.runtimes.flower import submission

        submission.deploy(settings)
    folder = Path(str(settings.output))
    return folder, json.loads((folder / "result.json").read_bytes())


def launch_detached(settings: Settings) -> Path:
    """Start a deployed run that outlives this process, and return its folder."""
    if settings.runtime != "deployment":
        raise UserError("--detach needs runtime=deployment; other runs end with their command.")
    from fl_app.runtimes.flower import submission

    settings = with_folder(settings)
    submission.deploy_detached(settings)
    return Path(str(settings.output))
