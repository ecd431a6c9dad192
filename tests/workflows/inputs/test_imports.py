import subprocess
import sys

LIST_MODULES = """
import sys
import countgeo.inference.fingerprint, countgeo.inputs.options, countgeo_pipeline.imagery.window
print(*sys.modules)
"""


def test_opening_scenes_imports_nothing_slow_that_it_may_not_need():
    imported = subprocess.check_output([sys.executable, "-c", LIST_MODULES], text=True).split()
    slow = {"scipy.ndimage", "scipy.sparse", "countgeo_pipeline.labels.formats.reader"}
    assert not slow & set(imported)
