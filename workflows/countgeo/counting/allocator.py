"""Having the C allocator reuse memory from one tile to the next."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_HEAP_BYTES = 64 * 2**20
"""The size of the heaps that glibc gives to threads. A block in one can be half as large."""


def keep_freed_memory() -> None:
    """Have glibc keep freed memory for reuse, for the rest of this process. See mallopt(3).

    By default it returns large blocks to the kernel, which must then zero them again for every
    layer's output. That takes an eighth of the time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _HEAP_BYTES // 2)
        mallopt(_M_TRIM_THRESHOLD, 4 * _HEAP_BYTES)
        mallopt(_M_TOP_PAD, _HEAP_BYTES)
