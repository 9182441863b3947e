"""What a job adds to a run beside the model: further sums, results and a site's figures."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_app.config.settings import Settings, resolve
from fl_app.errors import UserError
from fl_app.inference.saved_model import Model
from fl_app.privacy.accounting import Release
from fl_app.protocol.messages import Plan, Refusal
from fl_app.protocol.shard import Shard
from fl_app.server.parties import Parties
from fl_app.tasks.population import Population
from fl_app.tasks.task import Schema, Task

if TYPE_CHECKING:
    from flwr.serverapp import Grid

    from fl_app.server.federation import Federation
    from fl_app.server.outcome import Outcome
    from fl_app.server.rounds import Choice

Entries = dict[str, Any]  # JSON values


@dataclass(frozen=True)
class Trained:
    """A run whose model has been chosen, and whose nodes still answer."""

    federation: "Federation"
    choice: "Choice"
    model: Model
    survey: Entries | None  # from `RunHooks.survey`
    scored: bool  # false where the sites keep their exact metrics


class RunHooks:
    """A task names its subclass in `run_hooks_class`. This class adds nothing."""

    def __init__(self, task: Task) -> None:
        self.task = task

    @staticmethod
    def of(task: Task) -> "RunHooks":
        """The hooks that a task names."""
        return resolve(task.run_hooks_class)(task) if task.run_hooks_class else RunHooks(task)

    # At the server, in the order of a run.

    def share(self, federation: "Federation") -> Entries | None:
        """Before the schema: a summed table that the model keeps, for `Task.with_shared`."""
        return None

    def survey(self, parties: Parties, schema: Schema) -> tuple[Entries | None, list[Release]]:
        """Before training: counts that `results` gets, and what they have spent under DP."""
        return None, []

    def results(self, trained: Trained) -> Entries:
        """Entries of result.json. Two keys have a meaning of their own.

        `task_facts` are texts by name, which `train` prints. `sections` go in the report: each
        has a `title`, and any of a `text` and a table's `header` and `rows`.
        """
        return {}

    def refresh(self, grid: "Grid", settings: Settings, sites: Mapping[int, str]) -> "Outcome":
        """`fl-app refresh`: share anew for the run in `settings.resume`, without training."""
        raise UserError(f"The run in {settings.resume} has no share_risk, so nothing to refresh.")

    # Where the rows are.

    def share_alone(self, settings: Settings, population: Population) -> Entries | None:
        """As `share`, for a party that trains by itself."""
        return None

    def renew(self, plan: Plan, runs: Sequence[Path], trusted: Collection[str]) -> None:
        """Put the refreshed table of the plan into the models below these run folders."""
        raise Refusal("it has no model of that run")

    def scorecard(
        self, shard: Shard, model: Model, alert_rate: float | None
    ) -> tuple[Entries, list[str]]:
        """Entries of a site's scorecard.json, and lines for its log. It may have its own budget."""
        return {}, []
