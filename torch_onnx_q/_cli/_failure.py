"""How a command ends."""

PASSED, EXPORT_FAILED, USAGE, MISMATCH = 0, 1, 2, 3


class Failure(Exception):
    """EndToEnd the command with this message, and no traceback."""

    def __init__(self, message: str, status: int = USAGE) -> None:
        super().__init__(message)
        self.status = status
