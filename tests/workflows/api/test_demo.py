import subprocess
import sys

from click.testing import CliRunner

from countgeo.cli.main import cli
from tests.support import read_layer


def test_the_demo_prints_its_counts_beside_the_truth(tmp_path):
    result = CliRunner().invoke(cli, ["demo", "--out", str(tmp_path), "--max-time", "5s"])
    assert result.exit_code == 0
    assert "synthetic" in result.stdout
    counts = read_layer(tmp_path / "counts.gpkg", "counts")
    total = next(line.split() for line in result.stdout.splitlines() if line.startswith("all "))
    assert total[1:3] == [str(counts.true_count.sum()), f"{counts['count'].sum():.2f}"]
    assert result.stdout.split()[-1] == (tmp_path / "counts.html").as_uri()
    assert "data:image/webp" in (tmp_path / "counts.html").read_text()


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "model.safetensors").write_text("precious")
    assert CliRunner().invoke(cli, ["demo", "--out", str(tmp_path)]).exit_code == 2
    assert (tmp_path / "model.safetensors").read_text() == "precious"


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "countgeo", "infer", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--fields" in result.stdout
    assert not imported & {"torch", "rasterio", "distributed", "numpy", "jinja2"}
