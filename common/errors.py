"""The one kind of error that the command line shows as a message, without a traceback."""


class ReelError(Exception):
    """A problem that the user can mend. The message names the file, the cause and, where it can, the remedy."""


def first_line(error: BaseException) -> str:
    """What a library's error says first, or else its name."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def first_few(names: list[str], shown: int = 3) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")
