"""Bad input, damaged scenes, full disks and signals."""

import json
import resource
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from affine import Affine

import countgeo
from countgeo.cluster import worker
from tests.support import TRANSFORM, noise, read_layer, write_raster
from tests.workflows import rig
from tests.workflows.rig import run_cli


def damage(path):
    """Spoil some pixels in the middle of a deflated file, and leave its header whole."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 5000] = bytes(5000)
    path.write_bytes(data)


def compressed_scene(path, left=0):
    layout = {"compress": "deflate", "tiled": True, "blockxsize": 64, "blockysize": 64}
    return write_raster(
        path, noise(400, 250) // 4, TRANSFORM @ Affine.translation(left, 0), **layout
    )


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(worker, "sleep", lambda seconds: None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.tif", "absent.tif does not exist"),
        ("text.tif", "text.tif cannot be read"),
        ("damaged.tif", "damaged.tif cannot be read"),
        ("five.tif", "five.tif has 5 bands, and the model takes 3"),
        ("scenes --model text.tif", "text.tif is not a model"),
        ("scenes --fields absent.shp", "absent.shp does not exist"),
        ("scenes --out counts.shp", "must end in .gpkg"),
        ("scenes --out text.tif/counts.gpkg", "not a writable folder"),
        ("scenes --out s3://bucket/counts.gpkg", "s3://bucket/counts.gpkg is a URL"),
        ("scenes --out https://me:key@127.0.0.1/c.gpkg?key", " https://127.0.0.1/c.gpkg is a URL"),
        ("scenes --model https://127.0.0.1/m?token=key", " https://127.0.0.1/m is a URL"),
        ("scenes --workers 0", "--workers must be"),
        ("scenes --workers 2 --scheduler s.json", "Pass one"),
        ("scenes --slurm absent.toml", "absent.toml cannot be read"),
        ("scenes --slurm job.toml", "job.toml must set cores, memory, walltime"),
        ("scenes --wait soon", "not a duration"),
        (f"scenes --device cuda:{torch.cuda.device_count()}", "Pass --device cpu"),
    ],
)
def test_refused_input_gives_one_message_and_no_output(job, arguments, message):
    (job / "text.tif").write_text("not an image")
    damage(compressed_scene(job / "damaged.tif"))
    write_raster(job / "five.tif", noise(64, 64, bands=5))
    result = run_cli("infer", *arguments.split())
    assert result.exit_code == 2
    [line] = [line for line in result.output.splitlines() if "Counting in" not in line]
    assert message in line
    assert not list(job.glob("*counts*"))


def test_a_corrupt_scene_costs_only_itself(job):
    compressed_scene(job / "scenes/a.tif")
    alone = countgeo.infer("scenes", "alone.gpkg", fields="fields.gpkg", tile_size=rig.TILE_PX)
    damage(compressed_scene(job / "scenes/b.tif", left=250))
    (job / "scenes/c.tif").write_text("not an image")

    for run in ("first", "again"):
        result = run_cli("infer", "--config", "job.toml")
        assert result.exit_code == 3
        assert sorted(json.loads(result.stdout)["failed"]) == ["scenes/b.tif", "scenes/c.tif"]
        assert ("up to date" in result.stderr) == (run == "again")
    scenes, counts = read_layer("counts.gpkg", "scenes"), read_layer("counts.gpkg", "counts")
    assert scenes.status.tolist() == ["done", "failed", "failed"]
    assert scenes.error[1:].str.contains("cannot be read").all()
    assert counts.coverage.tolist() == [1, 0]
    assert np.isnan(counts["count"][1])
    rig.assert_same_result("counts.gpkg", alone.out)

    compressed_scene(job / "scenes/b.tif", left=250)
    (job / "scenes/c.tif").unlink()
    assert run_cli("infer", "--config", "job.toml").exit_code == 0
    assert read_layer("counts.gpkg", "counts").coverage.tolist() == [1, 1]


@pytest.mark.parametrize(("fields", "groups"), [(None, ["a", "none"]), ("fields.gpkg", ["a", "a"])])
def test_a_bad_scene_needs_no_group(job, fields, groups):
    (job / "scenes/junk.tif").write_text("not an image")
    result = countgeo.infer("scenes", fields=fields, group_by=r"/(\w)\.tif")
    assert list(result.failed) == ["scenes/junk.tif"]
    assert read_layer(result.out, "counts").group.fillna("none").tolist() == groups


def test_fields_that_lie_only_on_a_bad_scene(job):
    (job / "scenes/a.tif").write_text("not an image")
    compressed_scene(job / "scenes/b.tif", left=9000)
    with pytest.raises(countgeo.InputError, match=r"No polygon.*\n  scenes/a.tif cannot be read"):
        countgeo.infer("scenes", fields="fields.gpkg")


def test_a_passing_read_error_is_retried(job, monkeypatch):
    scene = compressed_scene(job / "scenes/a.tif")
    whole, expected = scene.read_bytes(), countgeo.infer("scenes", "calm.gpkg")
    damage(scene)

    def recover(seconds):
        with scene.open("r+b") as file:
            file.write(whole)

    monkeypatch.setattr(worker, "sleep", recover)
    rig.assert_same_result(countgeo.infer("scenes").out, expected.out)


@contextmanager
def files_limited_to(size):
    """Writes past this size fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class TestWholeOrNothing:
    @pytest.fixture
    def earlier(self, job):
        """An output, and then a new scene for it."""
        content = countgeo.infer("scenes").out.read_bytes()
        write_raster("scenes/b.tif", noise(400, 500), TRANSFORM @ Affine.translation(900, 0))
        return content

    def test_wherever_the_disk_fills(self, job, earlier):
        expected = countgeo.infer("scenes", "calm.gpkg").out
        for size in np.linspace(1000, expected.stat().st_size - 20_000, 16, dtype=int).tolist():
            with files_limited_to(size):
                result = run_cli("infer", "scenes")
            assert result.exit_code == 1
            assert "room" in result.stderr
            assert (job / "counts.gpkg").read_bytes() == earlier
        assert not list(job.glob(".*.part*"))
        rig.assert_same_result(countgeo.infer("scenes").out, expected)

    @pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
    def test_a_signal_as_the_new_file_is_put_in_place(self, job, earlier, processes, stop):
        script = (
            "import os, sys; from countgeo.cli.main import main;"
            "renaming = lambda event, args: event == 'os.rename' and '.part.gpkg' in str(args[0]);"
            f"sys.addaudithook(lambda *call: renaming(*call) and os.kill(os.getpid(), {stop}));"
            "main()"
        )
        assert processes.start(sys.executable, "-c", script, "infer", "scenes").wait() != 0
        assert (job / "counts.gpkg").read_bytes() == earlier
        assert bool(list(job.glob(".*.part*"))) == (stop == signal.SIGKILL)
        again = countgeo.infer("scenes")
        assert (again.scenes, again.tiles_counted) == (2, 0)
        assert not list(Path().glob(".*.part*"))
