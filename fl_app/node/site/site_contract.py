"""A site's contract: what its owner agrees to make public about its file."""

from pathlib import Path

from fl_app.config.data import ROLES, Data
from fl_app.config.fields import Frozen
from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.node.site.policy import Site
from fl_app.node.site.stored import write_stored
from fl_app.tasks.population import remember
from fl_app.tasks.task import build

_GLANCE = 10_000  # rows


class SiteContract(Frozen):
    """The file's layout, as a run reads it."""

    task: str
    columns: tuple[str, ...]
    roles: Data
    calendar: str | None = None  # the column of dates by whose months the budget is kept

    def facts(self) -> dict[str, str]:
        """What becomes public, in plain words by subject."""
        roles = self.roles.model_dump(include=set(ROLES), exclude_none=True)
        facts = {"task": self.task, "columns": ", ".join(self.columns)}
        return facts | {f"data.{role}": name for role, name in roles.items()}

    def apply(self, site: Site, settings: Settings) -> Settings:
        """The settings by which the site reads its file for a run."""
        return site.apply(settings)


def contract_for(site: Site, settings: Settings) -> SiteContract:
    """The contract that a run with these settings needs."""
    own = site.apply(settings)
    key = sources.identity(own), own.task
    return remember(f"contract of {site.folder}", key, lambda: _draft(site, own))


def keep_contract(folder: Path, contract: SiteContract) -> None:
    """Store an approved contract in the site's folder."""
    write_stored(folder / "contract.json", contract)


def _draft(site: Site, settings: Settings) -> SiteContract:
    name, frame, data = next(sources.tables(settings, _GLANCE))
    roles = build(settings.task).roles(frame, data, name)
    return SiteContract(
        task=settings.task.name,
        columns=site.data.columns or tuple(frame.columns),
        roles=Data(**roles.model_dump(include=set(ROLES))),
    )
