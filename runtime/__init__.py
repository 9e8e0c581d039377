from ._errors import PinnionError
