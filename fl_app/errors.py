"""The failure that users are shown as a sentence instead of a traceback."""


class UserError(Exception):
    """A problem with the settings, the data or the run. The message names its cause and remedy."""
