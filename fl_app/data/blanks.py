"""What people and programs write in place of a blank. All markers are in lower case."""

import re

SHEET_ERRORS = "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"

_ALWAYS = frozenset(["#n/a", "<na>", "\\n", "."])
# Each of these may also be a real word, so it is a blank only where no word is expected.
USUALLY_BLANK = frozenset(["na", "n/a", "nan", "null"])
SOMETIMES_BLANK = frozenset(["none", "?", "-"])
_AMONG_NUMBERS = frozenset(["n.a.", "nat", "missing"])

# No label and no activity is spelled so.
NEVER_A_NAME = _ALWAYS.union(map(str.lower, SHEET_ERRORS))
# `NA` may be a real case id, between `MZ` and `NB`.
NO_CASE_ID = (NEVER_A_NAME | USUALLY_BLANK | {"none"}) - {"na"}

MARKER_WORDS = sorted(_ALWAYS | USUALLY_BLANK | SOMETIMES_BLANK | _AMONG_NUMBERS)
# Among numbers and dates. A spreadsheet's error is no blank there, but a cell that does not fit.
BLANK_MARKER = re.compile(
    "|".join([*map(re.escape, MARKER_WORDS), "[?.–—-]+", "0000-00-00[ 0:]*"]), re.IGNORECASE
)
_SHEET_ERROR = re.compile(r"#[a-z/0]+[!?]")  # such as #REF!, in any language


def is_missing_id(word: str) -> bool:
    """Whether this text in lower case names no card and no counterparty."""
    return bool(not word or BLANK_MARKER.fullmatch(word) or _SHEET_ERROR.fullmatch(word))
