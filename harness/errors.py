"""The one error that users are meant to see."""


class UsageError(Exception):
    """The check could not be made. The message is one line: the cause and what to do."""
