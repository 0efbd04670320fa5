import os

import pytest
from hypothesis import settings

os.environ["NO_GCE_CHECK"] = "true"  # no library may look for a cloud's metadata server

import jax

from spnet_jax.runtime import keep_freed_memory
from tests.support import TINY, spnet

jax.config.update("jax_num_cpu_devices", 4)
keep_freed_memory()
settings.register_profile("quick", deadline=None, derandomize=True, max_examples=12, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    """Shared by this process and the commands that it starts, and by nothing else."""
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "xla"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.02"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A short run of a tiny SPNet on shapes. Tests must not train it further."""
    folder = tmp_path_factory.mktemp("run")
    spnet("train", *TINY, f"run_dir={folder}", "train.steps=30", "train.eval_every=10", "train.average_decay=0.5")
    return folder


@pytest.fixture(scope="session")
def real_data():
    from pathlib import Path

    if not os.environ.get("SPNET_TEST_DATA"):
        pytest.skip("SPNET_TEST_DATA is not set")
    return Path(os.environ["SPNET_TEST_DATA"])
