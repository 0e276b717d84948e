"""Keeps layers usable in a process that `os.fork` made, as multiprocessing's workers are."""

import ctypes
import os

from . import _native

_OMP_PAUSE_SOFT = 1


def end_threads_before_forks() -> None:
    """A child has none of its parent's threads, and GCC's OpenMP would wait for them for ever.

    Once they have ended, parent and child each start their own at their next call. torch shares these threads, so they
    may be there before any layer is.
    """
    # A lookup through the extension finds the OpenMP runtime that libmoiety uses.
    if pause := getattr(ctypes.CDLL(_native.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
