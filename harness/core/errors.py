"""Errors as users see them."""


class UsageError(Exception):
    """The check could not be made. The message is one line: the cause and what to do."""


def one_line(error: BaseException) -> str:
    """Someone else's exception, short enough to quote."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


class UnavailableError(Exception):
    """No model of this architecture can be made here."""


class RejectedError(Exception):
    """HF itself cannot run this case, though it raised nothing."""
