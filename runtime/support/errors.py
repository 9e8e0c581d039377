"""The one exception that users catch, and kinds of it that pinnion can go on from."""


class PinnionError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


class FailedCheck(PinnionError):
    """Compiled code does not give JAX's answers to the check vectors."""


class NotFinite(PinnionError):
    """A training step gave NaN or infinity, and was not taken."""
