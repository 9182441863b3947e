"""The `data.*` settings. Each is declared once, with the tags that say how it is treated.

A new column role is one line in `Data`, and its default in conf/config.yaml.
"""

from datetime import date
from enum import Enum, auto
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fl_app.config.column_contract import Contract
from fl_app.config.fields import (
    Count,
    Duration,
    Frozen,
    Pairs,
    as_names,
    ascending,
    names,
    seconds,
    whole_days,
)


class Tag(Enum):
    """What the rest of the package needs to know about a `data.*` setting."""

    ROLE = auto()  # names one column, which is no feature of a table
    FEATURE = auto()  # a role whose column is a feature all the same
    MODEL = auto()  # scoring needs it, so a site tells the server and a later run inherits it
    SPLIT = auto()  # decides which rows are tested and how they count, so `init=` inherits it
    SERVER = auto()  # in a deployment only the server sets it
    NARROWS = auto()  # a site sets it, and the server may narrow it
    # The built-in tasks that use it. A setting with none of these is used by all.
    SPAM = auto()
    FRAUD = auto()
    JOURNEY = auto()


Text = str | None
Names = tuple[str, ...]
WINDOWS = ("1h", "1d", "7d", "30d")
COUNTERPARTY_WINDOWS = ("7d", "14d", "28d")


class Layout(Frozen):
    """What the reader finds out from a whole file. None does not apply to its format."""

    encoding: Text = None
    delimiter: Text = None
    quotes_span_lines: bool = False  # whether a quoted cell may, where quotes are often only text
    traces_share_names: bool = False  # whether an XES log has traces without a name of their own


class Settled(Frozen):
    """What a site's contract fixes, beside the roles and the columns' contracts."""

    layout: Layout = Layout()
    labels: Names = ()  # the common ones, none of which is taken for a blank


class Reading(Frozen):
    """How a file is spelled. None leaves the matter to the reader."""

    header: bool = True
    header_row: Count | None = None
    encoding: Text = None
    delimiter: Text = None
    quoted: bool | None = None
    decimal: Literal[".", ","] | None = None
    dayfirst: bool | None = None
    sheet: Text = None
    rename: Pairs = ()
    relabel: Pairs = ()
    lacks: Annotated[Names, BeforeValidator(as_names)] = ()
    # Not for users. What the training file was found to be in, for new ones that are not Unicode.
    code_page: Text = Field(default=None, exclude_if=lambda code_page: not code_page)
    # Not for users. A site that lists no columns sets it, since a rare JSON key could itself be
    # data, such as a customer's name.
    common_keys_only: bool = Field(default=False, exclude=True)
    # Not for users. A site sets it from its contract. Nothing is then inferred from the file, so
    # that no row decides how another is read.
    settled: Settled | None = Field(default=None, exclude=True)


class Data(Reading):
    """Which file is read and what its columns mean."""

    path: Text = None
    size: Annotated[Count | None, Tag.SERVER] = None
    label: Annotated[Text, Tag.ROLE, Tag.MODEL] = None
    positive: Annotated[Text, Tag.SERVER] = None
    classes: Annotated[Names, Tag.SERVER] = ()
    text: Annotated[Text, Tag.ROLE, Tag.MODEL, Tag.SPAM] = None
    case: Annotated[Text, Tag.ROLE, Tag.MODEL, Tag.JOURNEY] = None
    activity: Annotated[Text, Tag.ROLE, Tag.MODEL, Tag.JOURNEY] = None
    order: Annotated[Text, Tag.ROLE, Tag.MODEL, Tag.JOURNEY] = None
    lifecycle: Annotated[Literal["complete", "all"] | None, Tag.MODEL, Tag.JOURNEY] = None
    cutoff: Annotated[Text, Tag.NARROWS] = None
    attributes: Annotated[Names, Tag.MODEL, Tag.NARROWS, Tag.JOURNEY] = ()
    client: Annotated[Text, Tag.ROLE] = None
    time: Annotated[Text, Tag.ROLE, Tag.MODEL, Tag.SPLIT] = None
    time_unit: Annotated[Duration | None, Tag.MODEL, Tag.FRAUD] = None
    group: Annotated[Text, Tag.ROLE, Tag.SPLIT] = None
    split: Annotated[Text, Tag.ROLE] = None
    weight: Annotated[Text, Tag.ROLE, Tag.SPLIT, Tag.SPAM, Tag.FRAUD] = None
    baseline: Annotated[Text, Tag.ROLE] = None
    segment: Annotated[Text, Tag.ROLE, Tag.FEATURE] = None
    entity: Annotated[Text, Tag.ROLE, Tag.MODEL, Tag.FRAUD] = None
    amount: Annotated[Text, Tag.ROLE, Tag.FEATURE, Tag.MODEL, Tag.FRAUD] = None
    counterparty: Annotated[Text, Tag.ROLE, Tag.MODEL, Tag.FRAUD] = None
    label_delay: Annotated[Duration | None, Tag.MODEL, Tag.FRAUD] = None
    windows: Annotated[Names, AfterValidator(ascending), Tag.MODEL, Tag.SERVER, Tag.FRAUD] = WINDOWS
    counterparty_windows: Annotated[
        Names, AfterValidator(whole_days), Tag.MODEL, Tag.SERVER, Tag.FRAUD
    ] = COUNTERPARTY_WINDOWS
    # True in stored runs that lack it, which used every column as it stood.
    raw: Annotated[bool, Tag.MODEL, Tag.SERVER] = True
    # Reading a table settles `auto`. Stored runs that lack it took all for copies.
    equal_rows: Annotated[Literal["auto", "copies", "events"], Tag.SPLIT, Tag.SERVER, Tag.FRAUD] = (
        "copies"
    )
    accept: Names = ()
    columns: Annotated[Names, Tag.MODEL, Tag.NARROWS, Tag.SPAM, Tag.FRAUD] = ()
    drop: Annotated[Names, Tag.NARROWS, Tag.FRAUD] = ()
    categories: Annotated[Names, Tag.MODEL, Tag.SERVER] = ()
    # Not for users. Whether the run has DP, under which a protected unit's rows stay together.
    private: bool = Field(default=False, exclude=True)
    # Not for users. At a site, the first and the last day that its budget has paid for.
    period: tuple[date, date] | None = Field(default=None, exclude=True)
    # Not for users. Reading a file fills it in.
    contracts: tuple[Contract, ...] = Field(default=(), exclude_if=lambda contracts: not contracts)

    @property
    def texts(self) -> list[str]:
        """The names that `text` lists with commas between them, or else its one name."""
        if not self.text:
            return []
        if "," not in self.text:
            return [self.text]
        return [name.strip() for name in names(self.text)]

    @property
    def unit_seconds(self) -> float:
        """What a number in `time` counts, unless it is a Unix time."""
        return seconds(self.time_unit) or 1.0

    @property
    def fixes_test_rows(self) -> bool:
        """Whether the data, and not the seed, decides which rows are tested on."""
        return bool(self.time or self.split)


def tagged(*tags: Tag) -> Names:
    """The settings that carry any of the tags."""
    fields = Data.model_fields
    return tuple(name for name in fields if any(tag in fields[name].metadata for tag in tags))


def used_by(name: str, task: str) -> bool:
    """Whether a task has a use for `data.<name>`. A user's own task may use any."""
    tasks = {"spam": Tag.SPAM, "fraud": Tag.FRAUD, "journey": Tag.JOURNEY}
    if task not in tasks or name not in tagged(*tasks.values()):
        return True
    return name in tagged(tasks[task])


def _of_type(annotation: object) -> Names:
    fields = Data.model_fields
    return tuple(name for name in fields if fields[name].annotation == annotation)


ROLES = tagged(Tag.ROLE)
# In a deployment a run or a site may set these, and they must agree.
SHARED_ROLES = (*ROLES, "time_unit", "label_delay", "lifecycle")
LISTS = _of_type(Names)  # typed as `a,b`
# These are taken as typed, without Hydra's grammar.
TEXTS = (*_of_type(Text), "decimal", "rename", "relabel", "time_unit", "label_delay")
