from typing import Any

__version__: str

class Tensor:
    """An array on a device. NumPy, PyTorch, CuPy and JAX take it by their from_dlpack."""

    @property
    def dtype(self) -> str:
        """As safetensors spells it: 'BF16'."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> str:
        """'host' or 'cuda:N'."""

    @property
    def read_only(self) -> bool: ...
    def data_ptr(self) -> int:
        """The address on the device, a multiple of 256."""

    def raw(self) -> Tensor:
        """The same memory as a flat U8 tensor, for libraries that lack the type."""

    def tobytes(self) -> bytes:
        """A copy on the host."""

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any: ...
    def _capsule(self) -> Any: ...

def load_file(path: bytes, device: str) -> dict[str, Tensor]: ...
def attach(name: str) -> dict[str, Tensor]: ...
