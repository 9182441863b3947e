"""One training run, in the runtime that its settings name."""

import json
from pathlib import Path
from typing import Any

from fl_app.federation.folder import with_folder
from fl_app.log import relay
from fl_app.settings import Settings


def launch(settings: Settings) -> tuple[Path, dict[str, Any]]:
    """The finished run's folder and its result.json."""
    settings = with_folder(settings)
    # Imported on demand: only the local runtime needs PyTorch in this process.
    if settings.runtime == "local":
        from fl_app.runtimes import local

        local.run(settings)
    else:
        from fl_app.runtimes import simulation

        simulation.run(settings, relay)
    folder = Path(str(settings.output))
    return folder, json.loads((folder / "result.json").read_bytes())
