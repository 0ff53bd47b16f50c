import errno


class Error(Exception):
    """Every failure of vramp. The message gives the cause, and then the remedy if there is one."""

    code: str = "invalid_argument"
    """The name of the C++ `vramp::Errc`, such as "no_device", or of an errno, such as "EACCES"."""

    subject: str = ""
    """The file, name or device concerned."""


class NotFoundError(Error, FileNotFoundError):
    """There is no such file or bundle."""

    errno = errno.ENOENT


class InvalidFileError(Error, ValueError):
    """A file is damaged, incomplete, ambiguous, or of another format."""


class OutOfMemoryError(Error, MemoryError):
    """The device has `available` bytes free, and `needed` were asked for."""

    def __init__(self, message: str, needed: int, available: int) -> None:
        super().__init__(message, needed, available)  # All in args, so that it can be pickled.
        self.needed = needed
        self.available = available

    def __str__(self) -> str:
        return str(self.args[0])


# Tracebacks then show the names that users import.
for _class in (Error, NotFoundError, InvalidFileError, OutOfMemoryError):
    _class.__module__ = "vramp"
