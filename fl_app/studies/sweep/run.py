"""A sweep is a Hydra multirun, whose sweeper picks the points and whose launcher runs them."""

import copy
import logging
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, OverrideParseException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from fl_app.config.compose import compose, search_path, separate
from fl_app.errors import UserError
from fl_app.folder import choose_folder, write_atomically, write_json
from fl_app.log import log, printable
from fl_app.runtimes.launch import launch
from fl_app.server.summary import LABELS
from fl_app.studies.sweep.points import Space, key_of, refuse_idle, spending

POINT_FILE = "point.json"


class _Loader(ConfigLoaderImpl):
    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """A job composes its own settings, so that a bad trial fails alone."""
        config = copy.deepcopy(master_config)
        config.hydra.overrides.task = sweep_overrides
        return config


@dataclass(frozen=True)
class _Job:
    """Hydra's task function. A launcher may send it to another process."""

    space: Space
    folder: Path
    total: int | None
    worst: float

    def __call__(self, _: DictConfig) -> float:
        """The validation figure that `select` names."""
        hydra = HydraConfig.get()
        overrides = cast(list[str], OmegaConf.to_container(hydra.overrides.task))
        folder, figure = self.folder / str(hydra.job.num), None
        values = {key_of(override): override.partition("=")[2] for override in overrides}
        record: dict[str, Any] = {"values": values, "error": None}
        if not log.handlers:  # in a launcher's worker
            log.addHandler(_Warnings(logging.WARNING))
            log.propagate = False
        try:
            point = self.space.point(overrides)
            select, split = point.settings.select, point.settings.split
            overlap = split.validation / (1 - split.validation - split.test)
            record["overlap"] = None if point.settings.data.time else overlap
            record |= {"values": point.values, "select": select, "budget": point.budget}
            result = launch(point.settings.but(output=str(folder)))[1]
            figure = (result["validation"] or {}).get(select)
            news = "done" if figure is None else f"validation {LABELS[select]} {figure:.4f}"
        except UserError as error:
            record["error"] = str(error)
        except Exception as error:
            write_atomically(folder / "traceback.txt", traceback.format_exc().encode())
            record["error"] = f"{error!r}; see {folder / 'traceback.txt'}"
        write_json(folder / POINT_FILE, record)
        name = self.space.name([f"{key}={value}" for key, value in record["values"].items()])
        count = f"{hydra.job.num + 1}/{self.total}" if self.total else hydra.job.num + 1
        _tell(
            f"[{count}] {name or 'run'}: "
            + (f"FAILED: {record['error']}" if record["error"] else news)
        )
        return self.worst if figure is None else figure


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(f"Warning: {record.getMessage()}")


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class Sweep:
    """Made only if every point's settings are valid. Nothing is written before `run`."""

    def __init__(self, overrides: Sequence[str], config_dir: str | None = None) -> None:
        setup_globals()
        self.command = [*(["--config-dir", config_dir] if config_dir else []), *overrides]
        others, literals = separate(overrides)
        if literals.get("resume"):
            raise UserError("A sweep cannot be resumed; resume one of its runs, without -m.")
        for key in map(key_of, others):
            if key.startswith(("hydra.sweep.", "hydra.run.")):
                raise UserError(f"A sweep's folder is named by output=; leave out {key}.")
        self._loader = _Loader(search_path(config_dir))
        given = self._parse(others)
        self._arguments = [str(o.input_line) for o in given if not o.is_hydra_override()]
        self._config = self._master(given, config_dir)

        sweeper = self._config.hydra.sweeper
        params = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
        axes = self._parse([*params, *self._arguments])
        self.space = Space(
            tuple(o for o in overrides if o not in others and key_of(o) != "output"),
            tuple(dict.fromkeys(o.key_or_group for o in axes if o.is_sweep_override())),
            config_dir and str(Path(config_dir).absolute()),
            Path.cwd(),
        )
        # An optimiser's points are not known yet, so one of them stands for all.
        self._searching = not sweeper._target_.endswith(".BasicSweeper")
        firsts = [_first(override) for override in axes]
        if not self._searching and any(override.is_interval_sweep() for override in axes):
            raise UserError("interval() needs an optimising sweeper; list values, or use range().")
        grid = [firsts] if self._searching else BasicSweeper.split_arguments(axes, None)[0]
        self._grid, self.points = zip(*self.space.check(grid), strict=True)
        if self._searching:
            self._aim()
        else:
            refuse_idle(firsts, self.points)
        output = literals.get("output")
        self.folder = choose_folder(output and str(Path(output).expanduser()), "sweep")

    @property
    def total(self) -> int | None:
        return None if self._searching else len(self.points)

    def run(self, progress: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Leave a numbered run folder per point. `progress` surrounds jobs of this process."""
        config, hydra = self._config, self._config.hydra
        write_atomically(self.folder / "multirun.yaml", OmegaConf.to_yaml(config).encode())
        hydra.sweep.dir = re.sub(r"(\\*)\$\{", r"\1\1\\${", str(self.folder))  # no interpolation
        worst = float("inf") if self.points[0].settings.select == "loss" else 0.0
        context = HydraContext(self._loader, callbacks := Callbacks(config))
        callbacks.on_multirun_start(config=config, config_name="config")
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context,
            task_function=_Job(self.space, self.folder, self.total, worst),
            config=config,
        )
        if budgets := [point.budget for point in self.points if point.budget]:
            _tell(spending(budgets if self.total else []))
        with progress() if hydra.launcher._target_.endswith(".BasicLauncher") else nullcontext():
            if self._searching:
                sweeper.sweep(self._arguments)
            else:
                assert sweeper.launcher
                size = hydra.sweeper.max_batch_size or len(self._grid)
                for start in range(0, len(self._grid), size):
                    for job in sweeper.launcher.launch(self._grid[start : start + size], start):
                        _ = job.return_value  # raises what a job could not even record
        callbacks.on_multirun_end(config=config, config_name="config")

    def _parse(self, overrides: list[str]) -> list[Override]:
        try:
            return OverridesParser.create(self._loader).parse_overrides(overrides)
        except OverrideParseException as error:
            raise UserError(
                f'Cannot read "{error.override}"; write name=a,b,c or name=range(0,5).'
            ) from None

    def _master(self, given: list[Override], config_dir: str | None) -> DictConfig:
        """The configuration from which Hydra makes the sweeper and the launcher."""
        if swept := [o for o in given if o.is_hydra_override() and o.is_sweep_override()]:
            raise UserError(f"{swept[0].key_or_group} cannot be swept; give one value.")
        firsts = [_first(override) for override in given]
        try:
            config = self._loader.load_configuration("config", firsts, RunMode.MULTIRUN)
        except (HydraException, ValueError):
            compose(firsts, config_dir, sweep=True)  # which says the same in one sentence
            raise
        hydra = config.hydra
        hydra.mode, hydra.job.name, hydra.job.chdir = RunMode.MULTIRUN, "fl-app", False
        hydra.output_subdir = None
        hydra.hydra_logging = hydra.job_logging = {"root": None}  # leaves logging to us
        return config

    def _aim(self) -> None:
        """Optuna minimises unless told otherwise, which would seek the worst AUC."""
        sweeper, select = self._config.hydra.sweeper, self.points[0].settings.select
        if "select" in self.space.swept:
            raise UserError("An optimiser needs one figure to go by; give select one value.")
        if "direction" in sweeper:
            sweeper.direction = direction = "minimize" if select == "loss" else "maximize"
            for override in self._config.hydra.overrides.hydra:
                if key_of(override) == "hydra.sweeper.direction" and direction not in override:
                    raise UserError(
                        f"A job returns its validation {select}, so {override} would seek the "
                        "worst settings; leave it out, or choose another figure with select=."
                    )


def _first(override: Override) -> str:
    """The override, with a sweep's first value in place of the sweep."""
    if not override.is_sweep_override():
        return str(override.input_line)
    if isinstance(interval := override.value(), IntervalSweep):
        return f"{override.get_key_element()}={interval.start}"
    for value in override.sweep_string_iterator():
        return f"{override.get_key_element()}={value}"
    raise UserError(f"{override.input_line} has no values.")
