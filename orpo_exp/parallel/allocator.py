"""Two settings of glibc's allocator that matter on a CPU. Elsewhere these functions do nothing."""

import ctypes
import gc
import os
import sys

_HUGE_PAGES = "glibc.malloc.hugetlb"


def restart_with_huge_pages() -> None:
    """XLA maps each call's scratch memory afresh, and with small pages the faults take a tenth of
    a step. glibc reads its setting only when a process starts. A user's own value stands."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_our_process = (
        sys.orig_argv[-len(sys.argv) - 1 :][:2] == ["-m", "orpo_exp"]
        or os.path.basename(sys.orig_argv[-len(sys.argv) :][0]) == "orpo-exp"
    )
    if sys.platform == "linux" and is_our_process and _HUGE_PAGES not in tunables:
        setting = f"{tunables}:{_HUGE_PAGES}=1".lstrip(":")
        sys.stdout.flush()
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": setting})


def release_memory() -> None:
    """Hand freed memory back to the system, which glibc would otherwise keep."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
