class CommandError(Exception):
    """A failure for the command line to report with no traceback."""


class BuildError(RuntimeError):
    """The shim could not be compiled."""
