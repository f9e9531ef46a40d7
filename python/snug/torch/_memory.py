"""Memory for programs, from PyTorch's allocator."""

import ctypes
import mmap
import threading

import torch

_libc = ctypes.CDLL(None)
_lock = threading.Lock()
HUGE_PAGE = 2 << 20


def allocate(size: int) -> torch.UntypedStorage:
    """Touching fresh memory in small pages would take longer than most steps do."""
    storage = torch.UntypedStorage(size, device="cpu")
    if size >= 2 * HUGE_PAGE:
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(storage.data_ptr() + skipped), ctypes.c_size_t(size - skipped)
        _libc.madvise(start, length, mmap.MADV_HUGEPAGE)
    return storage


def tensor_on(storage: torch.UntypedStorage, dtype: torch.dtype, shape: list[int], strides: list[int]) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def new_tensor(size: int, dtype: torch.dtype, shape: list[int], strides: list[int]) -> torch.Tensor:
    if size < 2 * HUGE_PAGE:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    return tensor_on(allocate(size), dtype, shape, strides)


class Recycler:
    """Hands out the same memory again if no tensor uses it any more."""

    def __init__(self) -> None:
        self._storage: torch.UntypedStorage | None = None

    def take(self, size: int, dtype: torch.dtype, shape: list[int], strides: list[int]) -> torch.Tensor:
        with _lock:
            storage = self._storage
            if storage is None or storage.nbytes() < size or torch._C._storage_Use_Count(storage._cdata) > 1:
                storage = self._storage = allocate(size)
            return tensor_on(storage, dtype, shape, strides)

    def release(self) -> None:
        self._storage = None


shared_arena = Recycler()
