"""A sweep is a Hydra multirun, whose sweeper picks the points and whose launcher runs them."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partialmethod
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import InstantiationException
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from fl_app.config.loading import chooses_option, load_with_hydra_node
from fl_app.config.overrides import command_line, is_within, key_of, split_off_literals
from fl_app.config.settings import is_built_in
from fl_app.errors import UserError
from fl_app.folder import choose_folder, write_atomically
from fl_app.studies.sweep import points
from fl_app.studies.sweep.points import Space, describe_privacy_cost, refuse_unused
from fl_app.studies.sweep.sweep_job import PointTrainer, print_now


class Sweep:
    """Made only if every point's settings are valid. Nothing is written before `run`."""

    def __init__(self, overrides: Sequence[str], config_dir: str | None = None) -> None:
        self.command = command_line(overrides, config_dir)
        for_hydra, literals = split_off_literals(overrides)
        _refuse_what_a_sweep_cannot_do(for_hydra, literals)
        given = points.parse(for_hydra, config_dir)
        self._arguments = [str(o.input_line) for o in given if not o.is_hydra_override()]
        self._config = _multirun_config(given, config_dir)

        sweeper = self._config.hydra.sweeper
        from_file = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
        axes = points.parse([*from_file, *self._arguments], config_dir)
        self.space = Space(
            literals=tuple(o for o in overrides if o not in for_hydra and key_of(o) != "output"),
            swept=tuple(dict.fromkeys(a.key_or_group for a in axes if a.is_sweep_override())),
            config_dir=config_dir and str(Path(config_dir).absolute()),
            base=Path.cwd(),
        )
        self._optimising = not sweeper._target_.endswith(".BasicSweeper")
        first = points.first_point(axes)
        # An optimiser's points are not known yet, so the first stands for all.
        grid = [first] if self._optimising else points.grid(axes)
        self._grid, self.points = zip(*self.space.check(grid), strict=True)
        if self._optimising:
            self._set_direction()
        else:
            refuse_unused(first, self.points)
        output = literals.get("output")
        self.folder = choose_folder(output and str(Path(output).expanduser()), "sweep")

    @property
    def total(self) -> int | None:
        """How many points there are, unless an optimiser decides."""
        return None if self._optimising else len(self.points)

    def run(self, progress: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Leave a numbered run folder per point. `progress` surrounds jobs of this process."""
        config = self._config
        write_atomically(self.folder / "multirun.yaml", OmegaConf.to_yaml(config).encode())
        config.hydra.sweep.dir = _without_interpolation(str(self.folder))
        worst = float("inf") if self.points[0].settings.select == "loss" else 0.0
        callbacks = Callbacks(config)
        callbacks.notify("on_multirun_start", config=config, config_name="config")
        context = HydraContext(cast(Any, _JobLoader()), cast(Any, callbacks))
        sweeper = _make_sweeper(
            context, PointTrainer(self.space, self.folder, self.total, worst), config
        )
        budgets = [point.budget for point in self.points if point.budget]
        if budgets:
            print_now(describe_privacy_cost(budgets if self.total else []))
        in_this_process = config.hydra.launcher._target_.endswith(".BasicLauncher")
        with progress() if in_this_process else nullcontext():
            if self._optimising:
                sweeper.sweep(self._arguments)
            else:
                self._launch_grid(sweeper)
        callbacks.notify("on_multirun_end", config=config, config_name="config")

    def _launch_grid(self, sweeper: Sweeper) -> None:
        """Hydra's own sweeper would also run the points that turned out equal."""
        assert sweeper.launcher
        batch_size = self._config.hydra.sweeper.max_batch_size or len(self._grid)
        for start in range(0, len(self._grid), batch_size):
            for job in sweeper.launcher.launch(self._grid[start : start + batch_size], start):
                _ = job.return_value  # raises what a job could not even record

    def _set_direction(self) -> None:
        """Optuna minimises unless told otherwise, which would seek the worst AUC."""
        if "select" in self.space.swept:
            raise UserError("An optimiser needs one metric to go by; give select one value.")
        hydra = self._config.hydra
        if is_built_in(hydra.sweeper._target_) and not find_spec("optuna"):
            raise UserError("hydra/sweeper=optuna needs a package: pip install optuna")
        if "direction" not in hydra.sweeper:
            return
        select = self.points[0].settings.select
        direction = "minimize" if select == "loss" else "maximize"
        hydra.sweeper.direction = direction
        for override in hydra.overrides.hydra:
            if key_of(override) == "hydra.sweeper.direction" and direction not in override:
                raise UserError(
                    f"A job returns its validation {select}, so {override} would seek the "
                    "worst settings; leave it out, or choose another metric with select=."
                )


class Callbacks:
    """The user's `hydra.callbacks`, as the one object that Hydra's launchers call."""

    def __init__(self, config: DictConfig) -> None:
        self._callbacks = [instantiate(node) for node in config.hydra.callbacks.values()]

    def notify(self, event: str, **arguments: Any) -> None:
        """Call each callback's method of this name. As in Hydra, its failure stops no job."""
        for callback in self._callbacks:
            try:
                getattr(callback, event)(**arguments)
            except Exception as error:
                print_now(f"Warning: {type(callback).__name__}.{event} failed: {error!r}")

    on_job_start = partialmethod(notify, "on_job_start")
    on_job_end = partialmethod(notify, "on_job_end")


class _JobLoader:
    """The part of Hydra's `ConfigLoader` that sweepers and launchers call."""

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """Only pass the overrides on: a job composes them itself, so a bad one fails alone."""
        config = copy.deepcopy(master_config)
        config.hydra.overrides.task = sweep_overrides
        return config


def _make_sweeper(context: HydraContext, job: PointTrainer, config: DictConfig) -> Sweeper:
    if not is_built_in(config.hydra.sweeper._target_):
        plugins = Plugins.instance()
        return plugins.instantiate_sweeper(hydra_context=context, task_function=job, config=config)
    # Hydra takes only the package hydra_plugins for plugins, so ours is made by hand.
    try:
        sweeper = instantiate(config.hydra.sweeper)
    except InstantiationException as error:
        raise UserError(f"hydra.sweeper is wrong: {error.__cause__ or error}") from None
    sweeper.setup(hydra_context=context, task_function=job, config=config)
    return sweeper


def _refuse_what_a_sweep_cannot_do(overrides: Sequence[str], literals: dict[str, Any]) -> None:
    if literals.get("resume"):
        raise UserError("A sweep cannot be resumed; resume one of its runs, without -m.")
    for key in map(key_of, overrides):
        if is_within(key, ["hydra.sweep", "hydra.run"]):
            raise UserError(f"A sweep's folder is named by output=; leave out {key}.")


def _multirun_config(given: Sequence[Override], config_dir: str | None) -> DictConfig:
    """The config from which Hydra makes the sweeper and the launcher."""
    for_hydra_itself = [override for override in given if override.is_hydra_override()]
    for override in for_hydra_itself:
        if override.is_sweep_override():
            raise UserError(f"{override.key_or_group} cannot be swept; give one value.")
    # An experiment's file may hold the sweep.
    options = [override for override in points.first_point(given) if chooses_option(override)]
    config = load_with_hydra_node([*options, *points.first_point(for_hydra_itself)], config_dir)
    hydra = config.hydra
    hydra.mode = RunMode.MULTIRUN
    hydra.job.chdir = False
    hydra.output_subdir = None
    hydra.hydra_logging = hydra.job_logging = {"root": None}  # leaves logging to us
    return config


def _without_interpolation(text: str) -> str:
    """Escape `${`, and the backslashes before it, for OmegaConf."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
