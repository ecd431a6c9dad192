"""The peers' own virtual environment, and the commands that run in it."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

from dask.system import CPU_COUNT

from benchmarks.measure import Measured, measure

_HERE = Path(__file__).parent


def install(folder: Path) -> Path:
    """Make it, unless it is there, and return its Python.

    It sees this environment's packages behind its own, so both sides run the same build of torch.
    """
    python, done = folder / "bin" / "python", folder / "installed"
    wanted = _HERE / "requirements.txt"
    if not (done.exists() and done.read_text() == wanted.read_text()):
        venv.create(folder, with_pip=True, symlinks=True)
        own = sysconfig.get_path("purelib", "venv", {"base": folder})
        Path(own, "shared.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", wanted], check=True)
        measure([python, _HERE / "export_yolo.py", folder / "yolo.onnx"], env=_offline(folder))
        done.write_text(wanted.read_text())
    return python


def run_sahi(folder: Path, image: Path) -> Measured:
    """On the cores that countgeo would use. More threads than a container's quota would slow it."""
    command = [install(folder), _HERE / "sliced_yolo.py", image, CPU_COUNT]
    return measure(command, env=_offline(folder))


def run_openvino(folder: Path, image: Path) -> Measured:
    script, graph = _HERE / "looped_yolo.py", folder / "yolo.onnx"
    return measure([install(folder), script, image, CPU_COUNT, graph])


def _offline(folder: Path) -> dict[str, str]:
    """Keeps Ultralytics from sending telemetry, looking for updates and installing packages."""
    settings = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder)}
    return os.environ | settings
