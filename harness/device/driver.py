"""The few CUDA driver calls that torch does not offer, on the context that torch made current."""

import ctypes
from functools import cache
from typing import Any

_PERSISTING_L2_LIMIT = 0x06
_LAZY_PEER_ACCESS = 1


class DriverError(RuntimeError):
    pass


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise DriverError(f"CUDA error: {(text.value or b'unknown').decode()}")


class Memory:
    """Device bytes that `torch.as_tensor` can view."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def allocate_shared(size_bytes: int) -> tuple[Memory, str]:
    """An allocation of its own, because a handle exports the whole of one, and the handle."""
    address, handle = ctypes.c_uint64(), _IpcHandle()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size_bytes))
    _call("cuIpcGetMemHandle", ctypes.byref(handle), address)
    return Memory(address.value, size_bytes), bytes(handle).hex()


def open_shared(handle: str, size_bytes: int) -> Memory:
    address = ctypes.c_uint64()
    raw = _IpcHandle.from_buffer_copy(bytes.fromhex(handle))
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), raw, _LAZY_PEER_ACCESS)
    return Memory(address.value, size_bytes)


def fill(address: int, size_bytes: int, value: int) -> None:
    _call("cuMemsetD8_v2", ctypes.c_uint64(address), ctypes.c_ubyte(value), ctypes.c_size_t(size_bytes))


def read(address: int, size_bytes: int) -> bytes:
    data = ctypes.create_string_buffer(size_bytes)
    _call("cuMemcpyDtoH_v2", data, ctypes.c_uint64(address), ctypes.c_size_t(size_bytes))
    return data.raw


def synchronize() -> None:
    _call("cuCtxSynchronize")


def unpin_l2() -> None:
    """Make lines marked as persisting ordinary again, so that a flush evicts them."""
    _library().cuCtxResetPersistingL2Cache()  # fails harmlessly on cards without the feature


def pinned_l2_bytes() -> int:
    size = ctypes.c_size_t()
    _library().cuCtxGetLimit(ctypes.byref(size), _PERSISTING_L2_LIMIT)
    return size.value


class Event:
    """A timing event that does not pass through `torch.cuda.Event`, which a solution can replace."""

    def __init__(self) -> None:
        self._handle, self._context = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuEventCreate", ctypes.byref(self._handle), 0)
        _call("cuCtxGetCurrent", ctypes.byref(self._context))

    def record(self) -> None:
        """Fire when the default stream gets here."""
        _call("cuEventRecord", self._handle, None)

    def record_all_streams(self) -> None:
        """Fire when every stream has finished what is queued now. Drivers before CUDA 12.5 need a wait."""
        if hasattr(_library(), "cuCtxRecordEvent"):
            _call("cuCtxRecordEvent", self._context, self._handle)
        else:
            synchronize()
            self.record()

    def has_fired(self) -> bool:
        return bool(_library().cuEventQuery(self._handle) == 0)

    def since_us(self, start: "Event") -> float:
        elapsed_ms = ctypes.c_float()
        _call("cuEventElapsedTime", ctypes.byref(elapsed_ms), start._handle, self._handle)
        return elapsed_ms.value * 1e3
