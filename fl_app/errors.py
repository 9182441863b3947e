"""The failures that users are shown as a sentence instead of a traceback."""

import re

OUT_OF_MEMORY = "Out of memory; use fewer rows or a smaller model, or give the process more."
# How DuckDB, C++, the system, PyTorch and pandas' parser say it without a `MemoryError`.
_ALLOCATION_FAILED = re.compile(
    r"Out of Memory Error|std::bad_alloc|\[Errno 12\]|CUDA out of memory"
    r"|\[enforce fail at alloc_cpu|Error tokenizing data\. C error: out of memory"
)


class UserError(Exception):
    """A problem with the settings, the data or the run. The message names its cause and remedy."""

    exit_status = 1

    def __init__(self, message: str = "", public: str | None = None) -> None:
        """`public` is a wording that quotes nothing from the data, which a site may send on."""
        super().__init__(message)
        self.public = public

    def __str__(self) -> str:
        # Code that catches a library's errors would blame the file that it was reading.
        return OUT_OF_MEMORY if is_out_of_memory(self) else super().__str__()


class TurnedAway(UserError):
    """The server does not accept a site's key, so restarting the site would not help."""

    exit_status = 77  # EX_NOPERM, after which the kit's systemd unit stays down


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether a failed allocation is this error, or lies behind it."""
    while error:
        if isinstance(error, MemoryError):
            return True
        # Only the start, since the rest may quote the data.
        if not isinstance(error, UserError) and _ALLOCATION_FAILED.match(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False
