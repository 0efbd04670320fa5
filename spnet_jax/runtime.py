"""Process-wide settings that the commands make. Importing the library changes none of them."""

import ctypes
import os
import platform
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import jax

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spnet-jax"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_compilation_cache_max_size", 4 * 2**30)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def keep_freed_memory() -> None:
    """XLA's CPU buffers come from malloc, which would unmap them and fault them in at every step."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)


def return_freed_memory() -> None:
    """Gives back the pages that `keep_freed_memory` has kept so far, for when buffers of other sizes take over."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def prepare_process() -> None:
    """Call it before JAX starts its threads, which is also before JAX can say what it runs on."""
    cache_compilations()
    accelerated = entry_points(group="jax_plugins") or find_spec("libtpu")
    if jax.config.values["jax_platforms"] == "cpu" or not accelerated:
        keep_freed_memory()
