"""The few CUDA driver calls that torch does not offer, on the context that torch made current."""

import ctypes
import mmap
import weakref
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

from cuda.bindings import driver as cuda

_HANDLE_BYTES = 64
_NEW_ELAPSED_TIME_SINCE = 12_080


class DriverError(RuntimeError):
    pass


def _checked(returned: tuple[Any, ...]) -> Any:
    """A binding returns its status, and then its result if it has one."""
    status, *results = returned
    if status:
        raise DriverError(f"CUDA error: {(cuda.cuGetErrorString(status)[1] or b'unknown').decode()}")
    return results[0] if results else None


class Memory:
    """Device bytes that `torch.as_tensor` can view. They are released once no view is left."""

    def __init__(self, address: int, size_bytes: int, release: Callable[[], object]) -> None:
        self.address = address
        weakref.finalize(self, release)
        self.__cuda_array_interface__ = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def allocate_shared(size_bytes: int) -> tuple[Memory, str]:
    """New memory and its IPC handle. It is an allocation of its own, because a handle exports the whole of one."""
    address = _checked(cuda.cuMemAlloc(size_bytes))
    memory = Memory(int(address), size_bytes, partial(cuda.cuMemFree, address))
    return memory, _handle_of(address)


def export(address: int) -> tuple[int, int, int, str]:
    """The allocation that holds an address: its unique number, its start, its size and its IPC handle."""
    status, start, size_bytes = cuda.cuMemGetAddressRange(address)
    _checked((status,))
    number = _checked(cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID, start))
    return int(number), int(start), int(size_bytes), _kept_handle(int(number), int(start))


@lru_cache(maxsize=1024)
def _kept_handle(number: int, address: int) -> str:
    """By the allocation's number too, since a later one may have its address."""
    return _handle_of(address)


def open_shared(handle: str, size_bytes: int) -> Memory:
    """Raises DriverError, or ValueError for a malformed handle."""
    raw = cuda.CUipcMemHandle()
    ctypes.memmove(raw.getPtr(), bytes.fromhex(handle).ljust(_HANDLE_BYTES), _HANDLE_BYTES)
    address = _checked(cuda.cuIpcOpenMemHandle(raw, cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
    return Memory(int(address), size_bytes, partial(cuda.cuIpcCloseMemHandle, address))


def _handle_of(address: Any) -> str:
    handle = _checked(cuda.cuIpcGetMemHandle(address))
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()


def map_host_memory(pages: mmap.mmap) -> Memory:
    """The same bytes at an address on the device."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    _checked(cuda.cuMemHostRegister(address, len(pages), cuda.CU_MEMHOSTREGISTER_DEVICEMAP))
    on_device = int(_checked(cuda.cuMemHostGetDevicePointer(address, 0)))

    def release() -> None:
        cuda.cuMemHostUnregister(address)
        pages.close()

    return Memory(on_device, len(pages), release)


def fill(address: int, size_bytes: int, value: int) -> None:
    _checked(cuda.cuMemsetD8(address, value, size_bytes))


def read(address: int, size_bytes: int) -> bytearray:
    data = bytearray(size_bytes)
    _checked(cuda.cuMemcpyDtoH(data, address, size_bytes))
    return data


def has_context() -> bool:
    status, context = cuda.cuCtxGetCurrent()
    return not status and bool(int(context))


def synchronize() -> None:
    _checked(cuda.cuCtxSynchronize())


def unpin_l2() -> None:
    """Makes lines marked as persisting ordinary again, so that a flush evicts them."""
    cuda.cuCtxResetPersistingL2Cache()  # fails harmlessly on cards without the feature


def pinned_l2_bytes() -> int:
    return int(cuda.cuCtxGetLimit(cuda.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE)[1] or 0)


@cache
def _first_elapsed_time() -> Any:
    """The function of a driver before 12.8, which the bindings for CUDA 13 no longer call. None on a later one."""
    is_old = _checked(cuda.cuDriverGetVersion()) < _NEW_ELAPSED_TIME_SINCE
    return ctypes.CDLL("libcuda.so.1")["cuEventElapsedTime"] if is_old else None


class Event:
    """A timing event on the default stream."""

    def __init__(self) -> None:
        self._handle = _checked(cuda.cuEventCreate(0))
        self._default_stream = cuda.CUstream(0)

    def record(self) -> None:
        """Fires when the default stream gets here."""
        _checked(cuda.cuEventRecord(self._handle, self._default_stream))

    def since_us(self, start: "Event") -> float:
        if elapsed_time := _first_elapsed_time():
            handles = (ctypes.c_void_p(int(event._handle)) for event in (start, self))
            status = elapsed_time(ctypes.byref(milliseconds := ctypes.c_float()), *handles)
            return float(_checked((cuda.CUresult(status), milliseconds.value))) * 1e3
        return float(_checked(cuda.cuEventElapsedTime(start._handle, self._handle))) * 1e3
