"""A site's contract: how its file is read, and all that it tells about the file without noise.

It is drafted by reading the file as a simulation would. Once its owner has approved it, each cell
is read by the contract alone, so that no row decides how another is read.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field, field_serializer

from fl_app.config.compose import compose
from fl_app.config.data import ROLES, SHARED_ROLES, Data, Layout, Settled, Tag, tagged
from fl_app.config.fields import Frozen
from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.data.columns import column_key
from fl_app.data.labels import class_indices, merge_classes
from fl_app.data.profiles import Profiles, check_unchanged
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.node.site import contract_facts
from fl_app.node.site.policy import Site, is_same_role
from fl_app.node.site.stored import read_stored, write_stored
from fl_app.protocol.messages import Refusal
from fl_app.tasks.dataset import Dataset, read_dataset
from fl_app.tasks.population import remember
from fl_app.tasks.table_task import sampled_times
from fl_app.tasks.task import Task, build

FILE = "contract.json"
_NARROWING = tagged(Tag.NARROWS)
# What each run chooses anew. None of it changes how a cell is read.
_CHOICES = {"path", "cutoff", *tagged(Tag.SERVER)} - {"categories", "raw", "equal_rows"}
_RARE_SHARE = 0.005
_DATED_ROWS = 10_000  # that show whether the times are dates


class SiteContract(Frozen):
    """What `contract.json` holds."""

    format: Literal[3] = 3
    task: dict[str, str]
    asked: Data  # the site's config, with what the run that it was drafted for has added
    roles: Data  # the same, with all that the file has settled: roles, columns and their contracts
    layout: Layout
    profiles: Profiles = Field(default={})
    left_out: tuple[str, ...] = ()  # the `column_key`s of identifiers and trends
    classes: tuple[str, ...] = ()  # or activities; those of at least `min-count` units
    rare_classes: tuple[str, ...] = ()  # those of them that may be slips
    calendar: str | None = None  # the column of dates by whose months the budget is kept

    @field_serializer("asked", "roles", "layout", "profiles")
    def _without_defaults(self, part: Frozen | Profiles) -> dict[str, Any]:
        """So that the file is short enough to read."""
        if isinstance(part, dict):
            return {key: self._without_defaults(profile) for key, profile in part.items()}
        return part.model_dump(mode="json", exclude_defaults=True)

    def facts(self) -> dict[str, str]:
        """What becomes public, in plain words by subject."""
        return contract_facts.facts(self)

    def apply(self, site: Site, settings: Settings) -> Settings:
        """The settings by which the site reads its file for a run that fits this contract."""
        settings = site.apply(settings)
        wanted = settings.data
        columns = self.roles.columns
        if wanted.columns and wanted.columns != self.asked.columns:
            columns = _named(columns, wanted.columns)
        dropped = _named(columns, wanted.drop)
        columns = tuple(name for name in columns if name not in dropped)
        if self.roles.columns and not columns:
            raise Refusal("the run leaves it no column to predict from")
        data = self.reading().but(
            **{name: getattr(wanted, name) for name in _CHOICES},
            columns=columns,
            attributes=_named(self.roles.attributes, wanted.attributes),
        )
        return settings.but(data=data)

    def fits(self, settings: Settings) -> bool:
        """Whether it covers a run, given with the site's config. The rows have no say in this."""
        wanted = settings.data
        others = Data.model_fields.keys() - {*_CHOICES, *_NARROWING, *SHARED_ROLES, "categories"}
        others -= {"common_keys_only"}
        return (
            _task_of(settings) == self.task
            and all(self._has_role(role, getattr(wanted, role)) for role in SHARED_ROLES)
            and all(self._has_setting(name, getattr(wanted, name)) for name in others)
            and self._has_columns(wanted)
            and self._has_categories(wanted.categories)
        )

    def check_classes(self, task: Task, declared: tuple[str, ...]) -> None:
        """Refuse a `data.classes` that leaves out one of the site's classes."""
        label = self.roles.label or self.roles.activity or ""
        if not declared or column_key(label) in map(column_key, self.roles.accept):
            return
        wanted = merge_classes([*declared, *task.own_classes])
        places = class_indices(pd.Categorical(self.classes), wanted)
        lost = {name for name, place in zip(self.classes, places, strict=True) if place < 0}
        if task.has_cases:  # a run may well ask for only some activities
            is_refused = bool(lost) and len(lost) == len(self.classes)
        elif len(set(places) - {-1}) < len(wanted):  # a rare one may be a declared class, renamed
            is_refused = bool(lost)
        else:
            is_refused = bool(lost - set(self.rare_classes))
        if is_refused:
            raise Refusal(
                f'data.classes would leave out its class "{min(lost)[:40]}"; it can map its labels '
                f'with data.relabel, or set data.accept = "{label}"'
            )

    def reading(self) -> Data:
        """The `data.*` settings that read all its columns, and infer nothing."""
        return self.roles.but(settled=Settled(layout=self.layout, labels=self.classes))

    def _has_role(self, role: str, wanted: str | None) -> bool:
        if wanted is None:
            return getattr(self.asked, role) is None
        held = filter(None, (getattr(self.asked, role), getattr(self.roles, role)))
        return any(is_same_role(role, name, wanted) for name in held)

    def _has_setting(self, name: str, wanted: object) -> bool:
        return wanted in (getattr(self.asked, name), getattr(self.roles, name))

    def _has_columns(self, wanted: Data) -> bool:
        if not all(_named(self.roles.attributes, [name]) for name in wanted.attributes):
            return False
        if wanted.columns == self.asked.columns:
            return set(wanted.drop) >= set(self.asked.drop)
        with_roles = [getattr(self.roles, role) or "" for role in ROLES]
        offered = (*self.roles.columns, *with_roles, *wanted.drop)
        return bool(wanted.columns) and all(_named(offered, [name]) for name in wanted.columns)

    def _has_categories(self, wanted: tuple[str, ...]) -> bool:
        codes = {contract.key for contract in self.roles.contracts if contract.has_codes}
        asked = set(map(column_key, self.asked.categories))
        return asked <= set(map(column_key, wanted)) <= codes | asked


def contract_for(site: Site, settings: Settings) -> SiteContract:
    """The kit's contract if it covers the run and still describes the file; or else a new draft."""
    return _kept_or_drafted(site, site.apply(settings))


def keep_contract(folder: Path, contract: SiteContract) -> None:
    """Store a contract in the site's folder."""
    write_stored(folder / FILE, contract)


def try_file(site: Site) -> str:
    """Read the file as the site starts, and say how it went. The first start drafts a contract."""
    settings = site.default_run()
    if not settings:  # a task of the user's own is known only once a run brings its settings
        tables = sources.tables(compose([]).but(data=site.data))
        return f"{site.data.path} has {sum(len(frame) for _, frame, _ in tables):,} rows."
    contract, path = _kept_or_drafted(site, settings), site.folder / FILE
    if not path.exists():
        keep_contract(site.folder, contract)
    return f"Its contract is in {path}."


def _kept_or_drafted(site: Site, settings: Settings) -> SiteContract:
    settings = settings.but(dp=settings.dp.but(name="none"))  # one contract serves both
    # The contract is exact, so no server may choose the cases that it is drawn from.
    settings = settings.but(task=settings.task.with_usual_ends())
    kept = read_stored(site.folder / FILE, SiteContract)
    if kept and kept.fits(settings):
        own = settings.but(data=kept.reading().but(path=settings.data.path))
        key = sources.identity(own), kept
        if remember(f"file under contract at {site.folder}", key, lambda: _holds(kept, site, own)):
            return kept
    defaults = {name: getattr(Data(), name) for name in _CHOICES - {"path"}}
    settings = settings.but(data=settings.data.but(**defaults))
    inputs = sources.identity(settings), _task_of(settings), site.min_count
    return remember(f"draft of {site.folder}", inputs, lambda: _draft(site, settings))


def _draft(site: Site, settings: Settings) -> SiteContract:
    task: Task = build(settings.task)
    dataset = _read(task, settings)
    roles = dataset.roles.but(path=None, code_page=None)
    if not site.data.text:
        site.check_columns(roles.texts)
    if not roles.raw:  # later rows may have blanks in any column
        roles = roles.but(contracts=tuple(one.but(blanks=True) for one in roles.contracts))
    units = _units_by_name(task, dataset)
    common = units[units >= site.min_count]
    contract = SiteContract(
        task=_task_of(settings),
        asked=settings.data.but(path=None),
        roles=roles,
        layout=_one_layout(dataset.layouts, str(site.data.path)),
        profiles=dataset.profiles,
        left_out=dataset.left_out,
        classes=tuple(sorted(common.index)),
        rare_classes=() if task.has_cases else _rare(common),
        calendar=_calendar(settings, roles),
    )
    return SiteContract.model_validate_json(contract.model_dump_json())  # as it will be stored


def _holds(contract: SiteContract, site: Site, settings: Settings) -> bool:
    """Whether the file can be read by its contract, and has not changed grossly."""
    task: Task = build(settings.task)
    try:
        dataset = _read(task, settings)
        names = *dataset.rows.columns, dataset.roles.label or ""
        check_unchanged("the file", dataset.profiles, contract.profiles, names)
    except UserError as error:
        log.warning("The file no longer fits its contract, so a new one is drafted. %s", error)
        return False
    units = _units_by_name(task, dataset)
    places = class_indices(pd.Categorical(list(units.index)), contract.classes)
    new = units.index[(units >= site.min_count) & (places < 0)]
    if len(new) and (class_indices(pd.Categorical(contract.classes), list(units.index)) < 0).any():
        log.warning("The file's classes have been renamed, so a new contract is drafted.")
        return False
    if len(new):
        log.warning(
            'The contract does not name "%s", which has become common. To draft and approve a new '
            "one, delete %s.",
            new[0][:40],
            site.folder / FILE,
        )
    return True


def _read(task: Task, settings: Settings) -> Dataset:
    dataset = read_dataset(task, settings)
    log.info("%s has %s usable rows.", settings.data.path, f"{len(dataset.rows):,}")
    return dataset


def _task_of(settings: Settings) -> dict[str, str]:
    return settings.task.question | {"_target_": settings.task.target}


def _named(columns: Collection[str], names: Collection[str]) -> tuple[str, ...]:
    """Those of the columns that have one of the names, or are part of a vector of that name."""
    keys = set(map(column_key, names))
    return tuple(
        name
        for name in columns
        if column_key(name) in keys or column_key(name).partition("[")[0] in keys
    )


def _units_by_name(task: Task, dataset: Dataset) -> pd.Series:
    """How many rows, cards or cases have each class or activity."""
    rows = dataset.rows
    if len(task.own_classes) > 1:  # no file spells them
        return pd.Series([], dtype=int)
    units = rows.keys if dataset.roles.entity else rows.cases
    units = np.arange(len(rows)) if units is None else units
    return pd.Series(units).groupby(task.names(rows), observed=True).nunique()


def _rare(units: pd.Series) -> tuple[str, ...]:
    return tuple(sorted(units.index[units < _RARE_SHARE * units.sum()]))


def _one_layout(layouts: tuple[Layout, ...], path: str) -> Layout:
    encodings = {layout.encoding for layout in layouts} - {None}
    delimiters = {layout.delimiter for layout in layouts} - {None}
    if len(encodings) > 1 or len(delimiters) > 1:
        raise UserError(
            f"The files of {path} differ in their encoding or their separator; save them alike, "
            "or set data.encoding."
        )
    return Layout(
        encoding=next(iter(encodings), None),
        delimiter=next(iter(delimiters), None),
        quotes_span_lines=any(layout.quotes_span_lines for layout in layouts),
        traces_share_names=any(layout.traces_share_names for layout in layouts),
    )


def _calendar(settings: Settings, roles: Data) -> str | None:
    """The column of times, if these are dates or Unix times."""
    name = roles.time or roles.order
    if not name:
        return None
    where, frame, _ = next(sources.tables(settings, _DATED_ROWS))
    _, dated = sampled_times(frame, roles.but(time=name), where)
    return name if dated.any() else None
