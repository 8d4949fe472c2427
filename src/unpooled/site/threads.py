"""The threads that a site answers with."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController

_MAX_THREADS = 8


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Threads don't survive a fork, so each process has its own."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))


def threads() -> ThreadPoolExecutor:
    return _threads(os.getpid())


def one_blas_thread() -> AbstractContextManager[object]:
    """Blocks run side by side, which beats BLAS's own threads on matrices this small."""
    return _blas().limit(limits=1)  # type: ignore[no-any-return]
