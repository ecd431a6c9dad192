import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource, threading
from countgeo.counting.allocator import keep_freed_memory

def tile():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    layers = [b"x" * 20_000_000 for _ in range(6)]
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

keep_freed_memory()
threading.Thread(target=lambda: [tile(), tile()]).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_second_tile_reuses_the_pages_of_the_first():
    as_under_dask = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=as_under_dask)
    first, second = map(int, output.split())
    assert second < first / 10
