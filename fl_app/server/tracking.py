"""A run's history as TensorBoard event files."""

import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from fl_app.config.settings import Settings
from fl_app.errors import UserError


def check(settings: Settings) -> None:
    """Called before training, so that no run is lost to a missing package."""
    if settings.tracking == "tensorboard" and not find_spec("tensorboard"):
        raise UserError("tracking=tensorboard needs a package: pip install tensorboard")


def write(settings: Settings, history: Sequence[dict[str, float | None]], folder: Path) -> None:
    if settings.tracking != "tensorboard":
        return
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    for earlier in folder.glob("events.out.tfevents.*"):
        earlier.unlink()  # a resumed run's history includes them
    writer = EventFileWriter(str(folder))
    for step, row in enumerate(history, 1):
        values = [
            Summary.Value(tag=name.replace("_", "/", 1), simple_value=value)
            for name, value in row.items()
            if name != "round" and value is not None
        ]
        writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
    writer.close()
