"""Where a run's tables come from: the user's files, a named set or a generated one."""

import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fl_app.config.settings import Data, Settings
from fl_app.data import generated, named
from fl_app.data.files import file_name, find_files, group_partitions
from fl_app.data.harmonising import harmonised
from fl_app.data.reading import read_chunks, read_table
from fl_app.data.transactions import transactions

_GENERATED = ("demo", "fedprox_synthetic", "transactions")


def is_generated(settings: Settings) -> bool:
    """Whether the rows are made up here, and come from no file."""
    return not settings.data.path and settings.dataset in _GENERATED


def describe(settings: Settings) -> str:
    """The data's name as users are shown it."""
    if settings.data.path:
        return Path(settings.data.path).name
    return f"{settings.dataset} (generated data)" if is_generated(settings) else settings.dataset


def identity(settings: Settings) -> object:
    """Differs whenever `tables` would give something else."""
    if is_generated(settings):
        cut = bool(settings.num_clients or settings.partition.name)
        return (
            settings.data,
            settings.dataset,
            cut,
            settings.dataset != "fedprox_synthetic" or settings.seed,
        )
    stamps = [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in _files(settings)]
    return settings.data, stamps


def tables(settings: Settings, head: int | None = None) -> Iterator[tuple[str, pd.DataFrame, Data]]:
    """Each table with its name and the roles of its columns; with `head`, only its first chunk."""
    data = settings.data.but(private=settings.dp.on)
    if not is_generated(settings):
        files = group_partitions(_files(settings))
        distinct = len({file_name(file) for file in files}) == len(files)
        shared = os.path.commonpath(list(files))
        for file, parts in files.items():
            name = file_name(file) if distinct else file.relative_to(shared).as_posix()
            if head:
                frame = next(read_chunks(file, data, head, parts))
            else:
                frame = read_table(file, data, parts)
            code_page = frame.attrs.pop("code_page", None)
            frame = harmonised(frame, data, name)
            # A single row can show the code page, so a private model must not store it.
            yield name, frame, data if data.private else data.but(code_page=code_page)
            del frame  # before the next is read
        return
    if settings.dataset == "demo":
        frame, roles = generated.demo(settings.task.name, data.size)
    elif settings.dataset == "transactions":
        frame, roles = transactions(data.size), {"client": "bank"}
    else:
        frame, roles = generated.fedprox_synthetic(settings.seed)
    if "client" in roles and (settings.num_clients or settings.partition.name):
        frame = frame.drop(columns=roles.pop("client"))
    roles = {role: name for role, name in roles.items() if not getattr(data, role)}
    yield describe(settings), frame, Data(**data.model_dump() | roles)


def _files(settings: Settings) -> list[Path]:
    return find_files(settings.data.path) if settings.data.path else [named.fetch(settings.dataset)]
