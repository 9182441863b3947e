"""The failure that users are shown as a sentence instead of a traceback."""


class UserError(Exception):
    """A problem with the settings, the data or the run. The message names its cause and remedy."""

    def __init__(self, message: str = "", public: str | None = None) -> None:
        """`public` is a wording that quotes nothing from the data, which a site may send on."""
        super().__init__(message)
        self.public = public
