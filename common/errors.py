"""The one kind of error that the command line shows as a message, without a traceback."""


class ReelError(Exception):
    """A problem that the user can mend. The message names the file, the cause and, where it can, the remedy."""
