"""The commands' exit codes, and the error that ends a command with a message."""

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


class CommandError(Exception):
    def __init__(self, message: str, exit_code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code
