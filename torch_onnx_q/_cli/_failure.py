"""A command ends with one of these exit statuses."""

PASSED, EXPORT_FAILED, USAGE, MISMATCH = 0, 1, 2, 3


class Failure(Exception):
    """A `Failure` ends the command with its message, and no traceback."""

    def __init__(self, message: str, status: int = USAGE) -> None:
        super().__init__(message)
        self.status = status
