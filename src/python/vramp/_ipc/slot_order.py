"""Keeps a borrowed slot safe when it is used on another stream than the borrow's."""

from vramp import _core

_DEFAULT_STREAMS = (0, 1)  # DLPack numbers CUDA's legacy default stream 1, and CUDA also 0.


class SlotOrder:
    """A channel orders only the borrow's stream. This makes up for any other consumer."""

    def __init__(self, stream: _core.Stream | int | None, device: str) -> None:
        self._stream, self._device = stream, device
        self._has_other_streams = False

    def before_use(self, consumer: int | None) -> None:
        """`consumer` is a CUDA stream, or None for the host."""
        if consumer is not None:
            if self._is_own(consumer):
                return
            self._has_other_streams = True
        if self._stream is not None:
            _core.finish_stream(self._stream, self._device)

    def before_return(self) -> None:
        # A consumer's stream may have been destroyed by now, so the wait is for the whole device.
        if self._has_other_streams:
            _core.finish_device(self._device)
        self._has_other_streams = False

    def end(self) -> None:
        """The borrow's stream need not last any longer, so it is not used again."""
        self._stream = None

    def _is_own(self, consumer: int) -> bool:
        own = self._stream
        handle = own.native_handle(True) if isinstance(own, _core.Stream) else own
        return handle == consumer or (handle in _DEFAULT_STREAMS and consumer in _DEFAULT_STREAMS)
