import enum
import errno

from vramp._base.op_error import OpError


class Error(Exception):
    """Every failure of vramp. The message gives the cause, and then the remedy if there is one."""

    code: str = "invalid_argument"
    """The name of a C++ `Errc` or `OpError`, such as "no_device", or of an errno: "EACCES"."""

    op_error: OpError | None = None
    """For a wrong request in file I/O."""

    subject: str = ""
    """The file, name or device concerned."""


class NotFoundError(Error, FileNotFoundError):
    """There is no such file, bundle or shared object."""

    code = "not_found"
    errno = errno.ENOENT


class InvalidFileError(Error, ValueError):
    """A file is damaged, incomplete, ambiguous, or of another format."""


class TimedOutError(Error, TimeoutError):
    """A wait has passed its timeout."""


class PeerDiedError(Error):
    """Another user of a shared object has died. The object stays usable."""

    code = "peer_died"


class PeerClosedError(Error, EOFError):
    """The other end of a channel has closed it. A new one may come."""


class ReadOnlyError(Error, RuntimeError):
    """A write to attached weights was refused, before it could end the CUDA context."""

    code = "refused"


# These three are not exported. They let code that was written for safetensors catch what it did.
class BadIndexError(Error, IndexError):
    """An index does not fit its tensor."""


class BadValueError(Error, ValueError):
    """An argument cannot be used."""


class NoDataError(Error, RuntimeError):
    """A tensor on the meta device has no values."""


class Limit(enum.Enum):
    """What a request for memory ran into."""

    DEVICE = "device"
    HARD_LIMIT = "hard_limit"
    POOL_MAXIMUM = "pool_maximum"


class OutOfMemoryError(Error, MemoryError):
    """`limit` leaves `available` bytes, and `needed` were asked for."""

    def __init__(
        self, message: str, needed: int, available: int, limit: Limit | str = Limit.DEVICE
    ) -> None:
        super().__init__(message, needed, available, limit)  # All in args, for pickle.
        self.needed = needed
        self.available = available
        self.limit = Limit(limit)

    def __str__(self) -> str:
        return str(self.args[0])


def about(subject: str, error: Error) -> Error:
    error.subject = subject
    return error


# Tracebacks then show the names that users import.
for _class in (Error, *Error.__subclasses__()):
    if _class not in (BadIndexError, BadValueError, NoDataError):
        _class.__module__ = "vramp"
