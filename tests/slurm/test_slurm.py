"""The SLURM job of workflows/jobs, on the real SLURM that `tests/slurm/run` starts."""

import json
import os
import subprocess

import psutil
import pytest

import countgeo
from tests.workflows import rig, turnstile
from tests.workflows.rig import until

pytestmark = pytest.mark.skipif(
    "COUNTGEO_TEST_SLURM" not in os.environ, reason="needs the SLURM of tests/slurm/run"
)


def slurm(*command, **options):
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options)
    return done.stdout.split()


def running():
    return slurm("squeue", "--noheader", "--states=RUNNING", "--format=%i")


def process_of(job):
    return psutil.Process(int(slurm("scontrol", "listpids", job)[5]))


@pytest.fixture
def folder(tmp_path, lively_model, monkeypatch):
    folder = rig.lay_out_job(tmp_path / "the analyst's job", lively_model)
    monkeypatch.chdir(folder)
    preload = f'interface = "lo"\nworker-extra-args = ["--preload", "{turnstile.__name__}"]'
    edits = {"cores = 8": "cores = 1", '"--gres=gpu:1"': "", '# interface = "ib0"': preload}
    rig.copy_job("slurm-workers.toml", folder, edits)
    rig.copy_job("slurm.sbatch", folder, {"--workers 4": "--workers 2"})
    monkeypatch.setenv("TURNSTILE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(rig.JOBS.parents[1]))
    return folder


def test_the_job_outlives_its_workers_and_resumes_after_its_own_end(folder, tmp_path):
    gate = turnstile.Turnstile(tmp_path)
    gate.close_after(20)
    [job] = slurm("sbatch", "--parsable", "slurm.sbatch")
    until(lambda: len(gate.passed) >= 20 and len(running()) == 3)

    workers = set(running()) - {job}
    ours = [process_of(job), psutil.Process(gate.passed[0]).parent()]
    rig.assert_admits_no_stranger({address for p in ours for address in rig.listening(p)})
    assert (folder / ".counts.gpkg.work/keys").stat().st_mode & 0o077 == 0

    slurm("scancel", *workers)  # What SLURM does at their walltime.
    until(lambda: not workers & set(running()) and not psutil.pid_exists(gate.passed[0]))
    gate.close_after(40)
    until(lambda: len(gate.passed) >= 40)

    slurm("scancel", "--batch", "--signal=TERM", job)  # And a minute before its own.
    until(lambda: not slurm("squeue", "--noheader"))
    saved = rig.saved_tiles(folder / "counts.gpkg")
    assert saved
    assert not (folder / "counts.gpkg").exists()

    gate.open()
    slurm("sbatch", "--wait", "slurm.sbatch")
    summary = json.loads((folder / "summary.json").read_text())
    calm = countgeo.infer("scenes", "calm.gpkg", fields="fields.gpkg", tile_size=rig.TILE_PX)
    assert summary["tiles_counted"] == calm.tiles_counted - saved
    rig.assert_same_result(folder / "counts.gpkg", calm.out)
    until(lambda: not slurm("squeue", "--noheader"))
    assert not (folder / ".counts.gpkg.work/keys").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('queue = "gpu"', 'queue = "absent"', "SLURM refuses .*[Ii]nvalid partition"),
        ("directives = []", 'directives = ["--hold"]', "no workers for 3 s"),
    ],
)
def test_jobs_that_never_start(folder, old, new, message):
    settings = folder / "slurm-workers.toml"
    settings.write_text(settings.read_text().replace(old, new))
    with pytest.raises(countgeo.ClusterError, match=message):
        countgeo.infer("scenes", slurm=settings, wait=3)
    until(lambda: not slurm("squeue", "--noheader"))
