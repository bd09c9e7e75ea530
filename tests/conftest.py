import ctypes
import functools
import os

import pytest

# Tiny models gain nothing from threads, and OpenMP's spinning starves the tests' other processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A worker's checks of its host take seconds, so only the tests that are about them ask for them.
os.environ.setdefault("TEMPER_SELF_TEST", "0")


@functools.cache
def has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 < count.value


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
