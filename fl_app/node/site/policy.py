"""A node that holds its own data. Only its own config says what is read and what may leave."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

from pydantic import ValidationError

from fl_app.config.compose import compose, task_of_roles
from fl_app.config.data import LISTS, ROLES, SHARED_ROLES, Data, Tag, tagged
from fl_app.config.earlier import TRAINED_ROWS
from fl_app.config.fields import Count, Fraction, Frozen, Positive, Whole, names, seconds
from fl_app.config.loading import CONF, read_group
from fl_app.config.own_classes import is_own_class
from fl_app.config.settings import Settings, validate
from fl_app.data.columns import column_key
from fl_app.errors import UserError
from fl_app.folder import state_folder
from fl_app.learners.learner import learner_class
from fl_app.protocol.messages import Refusal
from fl_app.tasks.task import build

_LISTS = (*LISTS, "trust", "peers")
_FLOWERS_STRATEGY = re.compile(r"flwr\.serverapp\.strategy\.[A-Z]\w*")


class Site(Frozen):
    """A site's config. docs/deployment.md explains the keys."""

    format: Literal[1, 2] = 1
    name: str
    server: str | None = None  # host:port, for `fl-app site`
    folder: Path  # of the ledger and of each run's record, model and scorecard
    task: str | None = None
    data: Data
    trust: tuple[str, ...] = ()  # `_target_` classes beyond fl-app's own
    alert_rate: Fraction | None = None  # its own alert budget, for its scorecard
    share_risk: str | None = None  # the counterparty column whose daily counts may be summed
    allow_unmasked: bool = False
    require_dp: bool = True
    max_epsilon: Positive = 20.0  # for each month, or for life; thirteen runs at the default of 4
    delta: Fraction = 1e-5  # at which the ledger states epsilon
    # The floors of a run without DP.
    min_rows: Whole = 50  # training rows here
    min_cohort: Whole = 10  # of this site's clients in a round, unless it has fewer
    min_count: Count = 5  # rows that must hold a value or a class before it is named
    peers: tuple[str, ...] = ()  # the other sites' fingerprints, beyond which it takes none
    approve_runs: bool = False
    approve_models: bool = False  # whether only `fl-app promote` makes a model current

    @classmethod
    def from_config(cls, config: Mapping[str, Any], node_id: int) -> Self:
        """From a node config, whose keys are our fields and the `data.*` settings."""
        values: dict[str, Any] = {"name": f"node {node_id}", "data": {}}
        for key, value in config.items():
            if key in ("partition-id", "num-partitions"):  # habits from Flower's tutorials
                continue
            key = key.replace("-", "_").removeprefix("data.").removeprefix("data_")
            own = key in Data.model_fields and key not in tagged(Tag.SERVER)
            listed = key in _LISTS and isinstance(value, str)
            (values["data"] if own else values)[key] = names(value) if listed else value
        if not (path := values["data"].get("path")):
            raise UserError("This node has no data.path in its config.")
        values["data"]["path"] = path = str(Path(str(path)).expanduser().absolute())
        folder = values.get("folder") or _default_folder(str(config.get("name", "")), path)
        values["folder"] = Path(str(folder)).expanduser()
        if not values.get("trust"):  # a task of the user's own may use these roles too
            values.setdefault("task", task_of_roles(*map(values["data"].get, ("text", "activity"))))
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [f"{item['loc'][-1]}: {item['msg'].lower()}" for item in error.errors()]
            raise UserError(f"This site's config is wrong: {'; '.join(problems)}.") from None

    def default_run(self) -> Settings | None:
        """The settings of a run that names nothing. None if the task is the user's own."""
        task = self.task or task_of_roles(self.data.text, self.data.activity) or "fraud"
        if self.trust and not (CONF / "task" / f"{task}.yaml").exists():
            return None
        return self.with_config(compose([f"task={task}"]))

    def describe(self) -> str:
        """The site's policy in plain words."""
        budget = f"at most epsilon {self.max_epsilon:g} at delta {self.delta:g} on a row"
        if self.require_dp:
            sentences = [
                f"This site joins only runs with differential privacy, and spends {budget}."
            ]
        else:
            sentences = [
                "This site also joins runs WITHOUT differential privacy, whose totals and models "
                f"can reveal its rows. Runs with it may spend {budget}."
            ]
        if self.allow_unmasked:
            sentences.append("If a run asks, it shows the server its own answers unmasked.")
        else:
            sentences.append("The server sees only totals over the sites.")
        waits = "Every run" if self.approve_runs else "A new contract or roster"
        sentences.append(f"{waits} waits for `fl-app approve`.")
        return " ".join(sentences)

    def run_folder(self, run: str) -> Path:
        """Where the site keeps a run's files."""
        return self.folder / "runs" / run

    def apply(self, settings: Settings) -> Settings:
        """`with_config`, for a run that the site's policy allows."""
        self._check(settings)
        settings = self.with_config(settings)
        self._check_roles(settings)
        return settings

    def with_config(self, settings: Settings) -> Settings:
        """The run's settings with this site's own, which a run may only narrow or add to."""
        asked, own = settings.data, self.data
        self.check_columns(asked.columns)
        # A table offers all its columns unless the site lists some, but an event log none.
        self.check_columns(asked.attributes, listed=(*own.attributes, *own.columns))
        data = own.but(
            **{name: getattr(asked, name) for name in tagged(Tag.SERVER)},
            **self._open_roles(asked),
            columns=asked.columns or own.columns,
            attributes=asked.attributes or own.attributes,
            drop=own.drop + asked.drop,
            common_keys_only=not own.columns,
        )
        split = settings.split.but(earlier_rows=self._trained_rows(settings))
        return settings.but(data=data, split=split, runtime="deployment")

    def _trained_rows(self, settings: Settings) -> str | None:
        """The site's own list for the earlier run that the server names, if it took part."""
        run = settings.split.earlier_rows
        if not (run and re.fullmatch(r"\w[\w-]*", run)) or settings.dp.on:
            return None
        file = self.run_folder(run) / TRAINED_ROWS
        return str(file) if file.exists() else None

    def check_columns(self, used: Iterable[str], listed: Iterable[str] | None = None) -> None:
        keys = set(map(column_key, used))
        allowed = (self.data.columns or keys) if listed is None else listed
        if keys - (set(map(column_key, allowed)) - set(map(column_key, self.data.drop))):
            raise Refusal("the run needs a column that it does not share")

    def check_query(self, target: str) -> None:
        """A query, named as module:class, must be fl-app's own or lie beside a trusted class."""
        module = target.partition(":")[0]
        trusted = {name.rpartition(".")[0] for name in self.trust}
        if not module.startswith("fl_app.") and module not in trusted:
            raise Refusal(f"its config does not trust the code {target}")

    def _open_roles(self, asked: Data) -> dict[str, str]:
        """The roles that the run names and the config leaves open."""
        added = {}
        for role in SHARED_ROLES:
            ours, theirs = getattr(self.data, role), getattr(asked, role)
            if not theirs or (ours and is_same_role(role, ours, theirs)):
                continue
            if ours or role == "client":  # whose budget the ledger keeps is up to the config
                raise Refusal(f"its config does not have data.{role}={theirs}, which the run names")
            added[role] = theirs
        self.check_columns(name for role, name in added.items() if role in ROLES)
        return added

    def _check_roles(self, settings: Settings) -> None:
        """Refuse a run that the site's own roles rule out."""
        try:
            validate(settings.model_dump())
            if settings.data.weight:  # which the server checks only if the run names it too
                learner_class(settings).check(settings)
        except UserError as error:
            raise Refusal(str(error)) from None
        if settings.dp.on and settings.data.entity and not build(settings.task).has_entities:
            raise Refusal("under dp it protects each data.entity, which this task would not")
        if not settings.share_risk:
            return
        if settings.secure_sum is False:
            raise Refusal("share_risk needs the secure sum")
        counterparty = settings.data.counterparty
        if not counterparty:
            raise Refusal("share_risk needs data.counterparty")
        if column_key(self.share_risk or "") != column_key(counterparty):
            raise Refusal(f'it shares no risk unless its config has share-risk = "{counterparty}"')

    def _check(self, settings: Settings) -> None:
        if self.task not in (None, settings.task.name):
            raise Refusal(f"its file is for task={self.task}")
        for target in (settings.task.target, settings.model.target, settings.model.learner):
            if not is_own_class(target) and target not in self.trust:
                raise Refusal(f"its config does not trust the code {target}")
        for target in _training_code(settings):
            if target not in self.trust:
                raise Refusal(f"its config does not trust the code {target}")
        if not settings.dp.on and self.require_dp:
            raise Refusal(
                "it requires differential privacy; leave out dp=none, or ask its owner to set "
                "require-dp = false"
            )
        encoder = getattr(settings.model, "encoder", None)  # which model=pretrained downloads
        usual = read_group("model")["pretrained"]["model"]["encoder"] if encoder else None
        if encoder != usual and encoder not in self.trust:
            raise Refusal(f"its config does not trust the pretrained model {encoder}")


def is_same_role(role: str, ours: str, theirs: str) -> bool:
    """Whether two values of one of the `SHARED_ROLES` mean the same."""
    if role == "label_delay":
        return seconds(ours) == seconds(theirs)
    return column_key(ours) == column_key(theirs)


def _training_code(settings: Settings) -> list[str]:
    """The loss, mods and strategy that a run names. Flower's own strategies only aggregate."""
    strategy = settings.strategy.target
    if strategy and _FLOWERS_STRATEGY.fullmatch(strategy):
        strategy = None
    return [name for name in (settings.client.loss, *settings.client.mods, strategy) if name]


def _default_folder(name: str, path: str) -> Path:
    """One for each site's name, so that a new file's name does not bring a new budget."""
    state = state_folder()
    folder = state / f"site-{quote(name, safe='')}"
    of_this_file = state / hashlib.sha256(os.fsencode(path)).hexdigest()[:12]  # until 0.2.0
    if not of_this_file.exists():
        return folder
    if not folder.exists():
        folder.symlink_to(of_this_file.name)
    return of_this_file
