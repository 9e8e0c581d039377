"""The one exception that users catch."""


class PinnionError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""
