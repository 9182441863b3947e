"""Whether the files or sites of a run fit together. The blame goes to the one that differs."""

from collections import Counter
from collections.abc import Mapping

import pandas as pd

from fl_app.data.codes import without_zeros
from fl_app.data.columns import column_key
from fl_app.data.labels import class_indices, merge_parties, shared_spelling
from fl_app.errors import UserError
from fl_app.log import log
from fl_app.tasks.table_task import HOUR


def check_columns(columns: Mapping[str, tuple[str, ...]]) -> None:
    """Refuse parties whose columns differ in more than order and spelling."""
    keys = {party: set(map(column_key, names)) for party, names in columns.items()}
    groups = list(keys.values())
    usual = max(keys, key=lambda party: (groups.count(keys[party]), len(keys[party])))
    others = f"{usual} has" if groups.count(keys[usual]) == 1 else f"{usual} has, as most do"
    for party, names in columns.items():
        lacking = [name for name in columns[usual] if column_key(name) not in keys[party]]
        extra = [name for name in names if column_key(name) not in keys[usual]]
        if HOUR in (*lacking, *extra):
            undated = party if HOUR in lacking else usual
            raise UserError(
                f"The data.time of {undated} holds no dates or Unix times, unlike the others'; "
                "save it as 2024-01-31 14:05."
            )
        if lacking:
            remedy = f'declare "data.lacks={lacking[0]}"'
            if extra:
                remedy = f'if that is its "{extra[0]}", set "data.rename={extra[0]}={lacking[0]}"'
            raise UserError(
                f'{party} lacks the column "{lacking[0]}" that {others}; {remedy}, or list the '
                "shared columns in data.columns."
            )
        if extra:
            raise UserError(
                f'{party} has a column "{extra[0]}" that {usual} lacks; leave it out with '
                "data.drop, or list the shared columns in data.columns."
            )


def check_shared_classes(labels: Mapping[str, tuple[str, ...]], activities: bool = False) -> None:
    """Refuse a party whose classes are most likely the others' under different names.

    Of `activities` a party may well have a third beside the others' two.
    """
    labels = {party: names for party, names in labels.items() if names}
    _refuse_lost_zeros(labels)
    respelled = shared_spelling(list(labels.values()))
    classes = merge_parties(list(labels.values()))
    held = {
        party: frozenset(class_indices(pd.Categorical([respelled.get(n, n) for n in own]), classes))
        for party, own in labels.items()
    }
    groups = Counter(held.values())
    # Parties that have no class beyond this one's may share its mistake.
    allies = {own: sum(groups[group] for group in groups if group <= own) for own in groups}
    for party in sorted(held, key=lambda party: allies[held[party]]):
        own = held[party]
        others = frozenset().union(*(group for group in groups if not group <= own))
        if len(own) > 1 and len(others) > 1 and not own & others:
            fault = "shares no class with the others"
        elif len(own) <= len(others) == 2 and own - others and others in groups and not activities:
            fault = "would add a third class to the others' two"  # 1 and 2 beside 0 and 1
        else:
            continue
        theirs = [classes[place] for place in sorted(others)]
        raise UserError(
            f"{party} {fault}: it has {_quoted_names(labels[party])}, and they have "
            f"{_quoted_names(tuple(theirs))}. Map its labels with data.relabel=old:new, or list "
            "all the classes in data.classes."
        )
    _warn_of_renamed_class(held, classes)


def _refuse_lost_zeros(labels: Mapping[str, tuple[str, ...]]) -> None:
    """`1` at one party is another's `01`, unless some party has both."""
    spellings: dict[str, dict[str, list[str]]] = {}  # by number, the parties of each spelling
    for party, names in labels.items():
        for name in filter(str.isdigit, names):
            spellings.setdefault(without_zeros(name), {}).setdefault(name, []).append(party)
    for parties in spellings.values():
        holders = [party for some in parties.values() for party in some]
        if len(parties) > 1 and len(set(holders)) == len(holders):
            odd, *_, usual = sorted(parties, key=lambda name: (len(parties[name]), len(name)))
            raise UserError(
                f'{parties[odd][0]} has "{odd}" where {parties[usual][0]} has "{usual}". Map its '
                f"labels with data.relabel={odd}:{usual} and so on, or list all the classes in "
                "data.classes."
            )


def _warn_of_renamed_class(held: Mapping[str, frozenset[int]], classes: tuple[str, ...]) -> None:
    """One party's own class in place of one that all others have may be a name, or may be real."""
    holders = Counter(place for own in held.values() for place in own)
    nearly_everywhere = {place for place in holders if holders[place] == len(held) - 1 > 1}
    for party, own in held.items():
        extra = tuple(classes[place] for place in sorted(own) if holders[place] == 1)
        lacking = tuple(classes[place] for place in sorted(nearly_everywhere - own))
        if extra and lacking:
            log.warning(
                "Only %s has %s, and only it lacks %s. If these are the same under other names, "
                "map them with data.relabel.",
                party,
                _quoted_names(extra),
                _quoted_names(lacking),
            )
            return


def _quoted_names(names: tuple[str, ...]) -> str:
    return ", ".join(f'"{name[:40]}"' for name in names[:4])
