"""Training rows that depend on earlier rows, which may lack a label or lie in another file."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from fl_app.config.settings import Settings
from fl_app.tasks.rows import Rows

if TYPE_CHECKING:
    from fl_app.tasks.dataset import Dataset
    from fl_app.tasks.source import SourceFile


class Timeline(ABC):
    """What a task keeps of all its rows, labelled or not, until it knows each row's client."""

    @classmethod
    def distinct(cls, files: list["SourceFile"]) -> list["SourceFile"]:
        """Files that are not each a client, with the rows that several have in only one."""
        return files

    @classmethod
    @abstractmethod
    def join(cls, files: Sequence["SourceFile"], dataset: "Dataset") -> Self:
        """One timeline from those of the files, whose rows are the dataset's."""

    @abstractmethod
    def split(self, dataset: "Dataset", settings: Settings) -> np.ndarray:
        """(rows,): the `Split` of each of the dataset's rows, or `UNUSED`."""

    @abstractmethod
    def deal(
        self, dataset: "Dataset", owners: np.ndarray, clients: int, cut: bool
    ) -> tuple[Rows, Self]:
        """The dataset's rows with the history that each one's client has, and the timeline dealt.

        `owners` (rows,) are client numbers. `cut` says that the clients are artificial.
        `dataset.roles` has the agreed `classes` in their order, and any `positive` one.
        """
