"""A Hydra sweeper that asks Optuna for each point.

Hydra's own plugin needs Optuna 2, from 2022, or a pre-release of Hydra.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import optuna
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf


@dataclass
class OptunaSweeper(Sweeper):
    """Its fields are the `hydra.sweeper.*` settings."""

    n_trials: int
    n_jobs: int
    direction: Literal["minimize", "maximize"]
    storage: str | None
    study_name: str | None
    params: dict[str, Any] | None
    sampler: optuna.samplers.BaseSampler

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._folder = Path(config.hydra.sweep.dir)
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        """Run the trials, and write the best to optimization_results.yaml."""
        assert self.launcher
        from_file = [f"{key}={value}" for key, value in (self.params or {}).items()]
        parsed = OverridesParser.create().parse_overrides([*from_file, *arguments])
        axes = {override.key_or_group: override for override in parsed}  # the last one counts

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(
            storage=self.storage,
            sampler=self.sampler,
            study_name=self.study_name,
            direction=self.direction,
            load_if_exists=True,
        )
        for first in range(0, self.n_trials, self.n_jobs):
            trials = [study.ask() for _ in range(min(self.n_jobs, self.n_trials - first))]
            points = [[_suggest(trial, axis) for axis in axes.values()] for trial in trials]
            for trial, job in zip(trials, self.launcher.launch(points, first), strict=True):
                study.tell(trial, job.return_value)

        best = {"name": "optuna", "best_params": study.best_params, "best_value": study.best_value}
        OmegaConf.save(best, self._folder / "optimization_results.yaml")


def _suggest(trial: optuna.Trial, axis: Override) -> str:
    """The override with the trial's value in place of a sweep."""
    if not axis.is_sweep_override():
        return str(axis.input_line)
    key = axis.get_key_element()
    interval = axis.value()
    if not isinstance(interval, IntervalSweep):
        return f"{key}={trial.suggest_categorical(key, list(axis.sweep_string_iterator()))}"
    assert interval.start is not None and interval.end is not None
    log = "log" in interval.tags
    if isinstance(interval.start, int) and isinstance(interval.end, int):
        return f"{key}={trial.suggest_int(key, interval.start, interval.end, log=log)}"
    return f"{key}={trial.suggest_float(key, interval.start, interval.end, log=log)}"
