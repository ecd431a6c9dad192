"""The cluster that `infer` starts by itself."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

import countgeo
from countgeo.cluster import embedded
from countgeo.cluster.embedded import WorkerPlan, plan_workers
from tests.support import difference, read_layer
from tests.workflows import rig
from tests.workflows.rig import until


@pytest.mark.parametrize(
    ("workers", "cores", "gpus", "expected"),
    [
        (None, 2, [], [(2, None)]),
        (None, 20, [], [(7, None), (7, None), (6, None)]),
        (3, 2, [], [(1, None)] * 3),
        (None, 64, ["0", "1"], [(8, "0"), (8, "1")]),
        (None, 2, ["4", "5", "GPU-ab"], [(1, "4"), (1, "5"), (1, "GPU-ab")]),
        (3, 6, ["0", "1"], [(2, "0"), (2, "1"), (2, "0")]),
    ],
)
def test_workers_share_the_cores_and_gpus(workers, cores, gpus, expected):
    assert plan_workers(workers, cores, gpus) == [WorkerPlan(*plan) for plan in expected]


def test_a_private_worker_for_each_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")  # As SLURM grants two of a node's GPUs.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    before, environment = set(rig.listening(psutil.Process())), dict(os.environ)
    with embedded.start(None, "cuda") as client:
        assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["3", "5"]
        rig.assert_admits_no_stranger(set(rig.listening(psutil.Process())) - before)
    assert dict(os.environ) == environment
    assert set(rig.listening(psutil.Process())) <= before


def test_one_named_gpu_gets_one_worker_however_many_cores_there_are(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(embedded, "CPU_COUNT", 32)
    with embedded.start(None, "cuda:1") as client:
        assert len(client.nthreads()) == 1


def test_counting_on_a_cpu_imports_neither_torch_nor_telemetry(job):
    script = (
        "import sys, countgeo\n"
        "assert countgeo.infer('scenes', device='cpu').points\n"
        "assert countgeo.inspect('scenes').model\n"
        "assert not {'torch', 'openvino_telemetry'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_workers_die_with_a_killed_run_and_never_look_beyond_loopback(job, processes, calm):
    (job / "sitecustomize.py").write_text(
        "import sys\n"
        "def watch(event, args):\n"
        "    if event == 'socket.connect' and args[1][0] != '127.0.0.1':\n"
        "        open('strayed', 'w').close()\n"
        "        raise OSError('not loopback')\n"
        "sys.addaudithook(watch)\n"
    )
    watched = os.environ | {"PYTHONPATH": str(job)}
    run = processes.countgeo("infer", "--config", "job.toml", "--workers", 2, env=watched)
    journal = job / ".counts.gpkg.work" / "tiles"
    until(lambda: journal.exists() and journal.stat().st_size)
    children = run.children(recursive=True)
    run.kill()
    run.communicate(timeout=rig.PATIENCE_S)  # Its pipes stay open for as long as any child lives.
    assert len(children) >= 2
    assert not (job / "strayed").exists()
    assert rig.run_cli("infer", "--config", "job.toml").exit_code == 0
    rig.assert_same_result(job / "counts.gpkg", calm.out)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("auto", 2e-2)])
def test_a_cuda_worker_agrees_with_the_cpu(job, workers, precision, tolerance):
    shared = {"scenes": "scenes", "fields": "fields.gpkg", "tile_size": 128}
    countgeo.infer(**shared, out="cpu.gpkg", device="cpu", precision="fp32")
    countgeo.infer(**shared, out="gpu.gpkg", device="cuda", precision=precision, workers=workers)
    cpu, gpu = (read_layer(name, "counts") for name in ("cpu.gpkg", "gpu.gpkg"))
    assert difference(cpu.gsp_count, gpu.gsp_count) < tolerance
    assert difference(cpu.point_count, gpu.point_count) < max(2 * tolerance, 2e-3)
