"""One training run, in the runtime that its settings name."""

import json
from pathlib import Path
from typing import Any

from fl_app.config.settings import Settings
from fl_app.folder import with_folder
from fl_app.log import log, relay


def launch(settings: Settings) -> tuple[Path, dict[str, Any]]:
    """The finished run's folder and its result.json."""
    settings = with_folder(settings)
    # Imported on demand: only the local runtime needs PyTorch in this process.
    if settings.runtime == "local":
        from fl_app.runtimes import local

        local.run(settings)
    else:
        _submit(settings)
    folder = Path(str(settings.output))
    return folder, json.loads((folder / "result.json").read_bytes())


def _submit(settings: Settings) -> None:
    from fl_app.runtimes import simulation
    from fl_app.runtimes.flower import superlink

    try:
        (simulation.run if settings.runtime == "simulation" else superlink.deploy)(settings, relay)
    except (KeyboardInterrupt, SystemExit, superlink.NoSuperLink):
        if (Path(str(settings.output)) / "config.yaml").exists():
            log.warning("Stopped; go on with resume=%s", settings.output)
        raise
