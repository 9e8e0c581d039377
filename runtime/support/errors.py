"""The one exception that users catch, and a kind of it that a build can go on from."""


class PinnionError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


class FailedCheck(PinnionError):
    """Compiled code does not give JAX's answers to the check vectors."""
