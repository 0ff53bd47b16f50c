"""Load models onto a GPU at the speed of the link, keep them there, and attach from any process.

PyTorch users want `vramp.torch`, which has the same functions and returns torch tensors.
"""

from vramp._base.errors import (
    Error,
    InvalidFileError,
    Limit,
    NotFoundError,
    OutOfMemoryError,
    PeerClosedError,
    PeerDiedError,
    ReadOnlyError,
    TimedOutError,
)
from vramp._base.op_error import (
    BatchMode,
    BoolConfigParameter,
    DriverControlFlags,
    DriverStatusFlags,
    FeatureFlags,
    FileHandleType,
    Opcode,
    OpError,
    SizeTConfigParameter,
    Status,
    StringConfigParameter,
)
from vramp._base.stream import Stream
from vramp._core import Tensor, __version__
from vramp._io.batch import Batch, BatchEntry, BatchEvent
from vramp._io.file import File, Future, deregister_buffer, library_path, register_buffer
from vramp._ipc.channel import ChannelReader, ChannelWriter, Delivery, Draft, MessageInfo
from vramp._ipc.objects import Barrier, SharedBuffer, SharedEvent, drop
from vramp._memory.buffer import Buffer
from vramp._memory.installation import (
    AllocationFailure,
    DriverPool,
    Installation,
    InstallationCause,
    InstallationIdentity,
    InstallationOutcome,
    InstallationRefusedError,
    InstallationRetry,
    InstallationState,
    InstallationStatus,
    ManagerOptions,
    OwnPool,
    install,
    installation_state,
)
from vramp._memory.manager import Manager, Reservation, Statistics, TagStatistics
from vramp._memory.native import min_cuda_version, native_handle, ptx_version
from vramp._memory.resource import Handover, Resource, current_resource, set_current_resource
from vramp._model.checkpoint import iter_weights
from vramp._model.save import save_file
from vramp._model.whole import BundleInfo, attach, bundles, load, load_file, park, wake
from vramp._process import Process, ProcessState, SuspensionReport, process_state, resume, suspend
from vramp._safe_open import safe_open

__all__ = [
    "AllocationFailure",
    "Barrier",
    "Batch",
    "BatchEntry",
    "BatchEvent",
    "BatchMode",
    "BoolConfigParameter",
    "Buffer",
    "BundleInfo",
    "ChannelReader",
    "ChannelWriter",
    "Delivery",
    "Draft",
    "DriverControlFlags",
    "DriverPool",
    "DriverStatusFlags",
    "Error",
    "FeatureFlags",
    "File",
    "FileHandleType",
    "Future",
    "Handover",
    "Installation",
    "InstallationCause",
    "InstallationIdentity",
    "InstallationOutcome",
    "InstallationRefusedError",
    "InstallationRetry",
    "InstallationState",
    "InstallationStatus",
    "InvalidFileError",
    "Limit",
    "Manager",
    "ManagerOptions",
    "MessageInfo",
    "NotFoundError",
    "OpError",
    "Opcode",
    "OutOfMemoryError",
    "OwnPool",
    "PeerClosedError",
    "PeerDiedError",
    "Process",
    "ProcessState",
    "ReadOnlyError",
    "Reservation",
    "Resource",
    "SharedBuffer",
    "SharedEvent",
    "SizeTConfigParameter",
    "Statistics",
    "Status",
    "Stream",
    "StringConfigParameter",
    "SuspensionReport",
    "TagStatistics",
    "Tensor",
    "TimedOutError",
    "__version__",
    "attach",
    "bundles",
    "current_resource",
    "deregister_buffer",
    "drop",
    "install",
    "installation_state",
    "iter_weights",
    "library_path",
    "load",
    "load_file",
    "min_cuda_version",
    "native_handle",
    "park",
    "process_state",
    "ptx_version",
    "register_buffer",
    "resume",
    "safe_open",
    "save_file",
    "set_current_resource",
    "suspend",
    "wake",
]
