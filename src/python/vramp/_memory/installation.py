import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vramp import _core
from vramp._base.arguments import device_name, unsigned
from vramp._base.errors import Error, Limit


@dataclass(frozen=True)
class OwnPool:
    """vramp's pool. `maximum` is of physical memory."""

    initial: int = 0
    maximum: int | None = None


@dataclass(frozen=True)
class DriverPool:
    """The driver's stream-ordered pool; only on a GPU."""

    initial: int = 0
    release_threshold: int | None = None


@dataclass(frozen=True)
class ManagerOptions:
    """Fixed at installation. `hard_limit` bounds the live bytes, and `base` supplies them."""

    hard_limit: int | None = None
    base: OwnPool | DriverPool = OwnPool()


@dataclass(frozen=True)
class InstallationIdentity:
    """Lets parts of a program that each install the manager recognize one another."""

    owner: bytes
    """16 bytes, as is `partition`."""
    callback_version: int
    partition: bytes


@dataclass(frozen=True)
class AllocationFailure:
    """What the failure callback is told: the request, the manager's bytes, and the limit met."""

    device: str
    nbytes: int
    live: int
    reserved: int
    limit: Limit
    retries: int


class InstallationStatus(enum.Enum):
    UNINSTALLED = "uninstalled"
    INCOMPLETE = "incomplete"
    UNIDENTIFIED = "unidentified"
    CALLBACK_PANICKED = "callback_panicked"
    OWNED = "owned"


class InstallationRetry(enum.Enum):
    INSTALLABLE = "installable"
    RETRYABLE = "retryable"
    REUSABLE = "reusable"
    PERMANENTLY_UNUSABLE = "permanently_unusable"


class InstallationCause(enum.Enum):
    NONE = "none"
    CURRENT_RESOURCE_REPLACED = "current_resource_replaced"
    FAILURE_CALLBACK_PANICKED = "failure_callback_panicked"
    FAILURE_CALLBACK_MISSING = "failure_callback_missing"
    IDENTITY_MISSING = "identity_missing"
    CURRENT_RESOURCE_INSTALL_FAILED = "current_resource_install_failed"
    OPTIONS_MISMATCH = "options_mismatch"
    IDENTITY_MISMATCH = "identity_mismatch"
    CALLBACK_BINDING_MISMATCH = "callback_binding_mismatch"


class InstallationOutcome(enum.Enum):
    INSTALLED = "installed"
    REUSED = "reused"


@dataclass(frozen=True)
class InstallationState:
    """Whether a device has a manager, and whether another installer can reuse it."""

    device_ordinal: int
    status: InstallationStatus
    retry: InstallationRetry
    cause: InstallationCause
    effective_options: ManagerOptions | None
    identity: InstallationIdentity | None
    installation_generation: int | None
    failure_callback_installed: bool
    current_resource_installed: bool
    failure_callback_panicked: bool


@dataclass(frozen=True)
class Installation:
    """What `install` did, and the state after it."""

    outcome: InstallationOutcome
    state: InstallationState


class InstallationRefusedError(Error):
    """`state.cause` says why."""

    code = "refused"

    def __init__(self, message: str, state: InstallationState) -> None:
        super().__init__(message, state)
        self.state = state

    def __str__(self) -> str:
        return str(self.args[0])


InstallationRefusedError.__module__ = "vramp"

FailureCallback = Callable[[AllocationFailure], bool | None]

# The callbacks that managers hold, so that an equal one is known for the same.
_bound: list[tuple[FailureCallback, _core.Callback]] = []
_installing = threading.RLock()


def install(
    device: str | int = "auto",
    options: ManagerOptions | None = None,
    *,
    on_failure: FailureCallback | None = None,
    identity: InstallationIdentity | None = None,
) -> Installation:
    """Give the device's manager its options and callback, for good, and make it current.

    `on_failure` may free, park and trim, and returns True to ask for a retry. A later call reuses
    the installation if that is OWNED and the arguments are equal, and is refused otherwise.
    """
    packed_identity = None
    if identity is not None:
        version = unsigned(identity.callback_version, "a callback's version")
        packed_identity = (identity.owner, version, identity.partition)
    name = device_name(device)
    with _installing:
        callback = None if on_failure is None else _bind(on_failure)
        outcome, fields, message = _core.install(
            name, _pack(options or ManagerOptions()), callback, packed_identity
        )
    state = _unpack_state(*fields)
    if outcome == "refused":
        refusal = InstallationRefusedError(message, state)
        refusal.subject = name
        raise refusal
    return Installation(InstallationOutcome(outcome), state)


def installation_state(device: str | int = "auto") -> InstallationState:
    """One consistent reading. It creates nothing, not even a CUDA context."""
    return _unpack_state(*_core.installation_state(device_name(device)))


def _bind(function: FailureCallback) -> _core.Callback:
    if not callable(function):
        raise TypeError(f"on_failure must be callable, and {type(function).__name__} is not")

    def call(device: str, nbytes: int, live: int, reserved: int, limit: str, retries: int) -> bool:
        return bool(
            function(AllocationFailure(device, nbytes, live, reserved, Limit(limit), retries))
        )

    _bound[:] = [entry for entry in _bound if entry[1].is_installed()]
    for known, callback in _bound:
        if known == function:
            return callback
    _bound.append((function, _core.Callback(call)))
    return _bound[-1][1]


def _pack(options: ManagerOptions) -> tuple[int | None, bool, int, int | None]:
    def size(value: int | None) -> int | None:
        return None if value is None else unsigned(value, "a size")

    base = options.base
    bound = base.release_threshold if isinstance(base, DriverPool) else base.maximum
    initial = unsigned(base.initial, "a size")
    return size(options.hard_limit), isinstance(base, DriverPool), initial, size(bound)


def _unpack_state(
    ordinal: int, status: str, retry: str, cause: str, options: Any, identity: Any, *rest: Any
) -> InstallationState:
    if options:
        hard_limit, drivers, *base = options
        options = ManagerOptions(hard_limit, DriverPool(*base) if drivers else OwnPool(*base))
    return InstallationState(
        ordinal,
        InstallationStatus(status),
        InstallationRetry(retry),
        InstallationCause(cause),
        options,
        identity and InstallationIdentity(*identity),
        *rest,
    )
