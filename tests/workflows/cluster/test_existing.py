"""`infer --scheduler`, on a real scheduler with worker processes."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest

import countgeo
from countgeo.cluster.dispatch import TASKS_PER_THREAD
from tests.support import noise, write_raster
from tests.workflows import rig
from tests.workflows.rig import run_cli, until


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with rig.Processes() as processes:
        cluster = rig.Standing(tmp_path_factory.mktemp("cluster"), processes)
        with cluster.client:
            yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.turnstile.reset()
    return shared_cluster


@pytest.fixture
def infer(job, cluster):
    """Start the job on the cluster, in a thread."""

    def start(scenes="scenes", **options):
        options |= {"fields": "fields.gpkg", "tile_size": rig.TILE_PX, "scheduler": cluster.file}
        return pool.submit(countgeo.infer, scenes, **options)

    with ThreadPoolExecutor(1) as pool:
        yield start
        cluster.turnstile.open()


def hold_at(cluster, tiles):
    cluster.turnstile.close_after(tiles)
    return lambda: len(cluster.turnstile.passed) >= tiles


def test_no_workers(cluster, job):
    cluster.keep_workers(0)
    result = run_cli("infer", "scenes", "--scheduler", cluster.address, "--wait", "1s")
    assert result.exit_code == 1
    assert "no workers for 1 s" in result.stderr
    assert not list(job.glob("*counts*"))


def test_a_late_worker_joins_in(cluster, infer, calm):
    cluster.keep_workers(1)
    held = hold_at(cluster, 5)
    run = infer()
    until(held)
    cluster.keep_workers(2)
    early, late = cluster.workers
    early.suspend()  # Or it might finish all that is left while the late one loads the model.
    cluster.turnstile.open()
    until(lambda: late.pid in cluster.turnstile.passed)
    early.resume()
    rig.assert_same_result(run.result().out, calm.out)
    assert len(cluster.turnstile.passed) == calm.tiles_counted


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_a_killed_client_repeats_only_what_was_in_flight(cluster, job, processes, calm, stop):
    cluster.keep_workers(2)
    held, command = hold_at(cluster, 45), ("infer", "--config", "job.toml")
    client = processes.countgeo(*command, "--scheduler", cluster.address)
    until(held)

    second = run_cli(*command)
    assert second.exit_code == 2
    assert "Another run is writing" in second.stderr
    tasks = cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    assert tasks <= 2 * TASKS_PER_THREAD

    client.send_signal(stop)
    assert client.wait() == (-stop if stop == signal.SIGKILL else 128 + stop)
    assert not (job / "counts.gpkg").exists()
    until(
        lambda: (
            "countgeo" not in str(cluster.client.run(lambda dask_worker: [*dask_worker.plugins]))
        )
    )
    saved = rig.saved_tiles(job / "counts.gpkg")
    largest_task = calm.tiles_counted // (2 * 2 * TASKS_PER_THREAD) + 1
    assert 0 < 45 - 2 * TASKS_PER_THREAD * largest_task <= saved

    cluster.turnstile.open()
    again = run_cli(*command, "--scheduler", cluster.file)
    assert json.loads(again.stdout)["tiles_counted"] == calm.tiles_counted - saved
    rig.assert_same_result(job / "counts.gpkg", calm.out)


def test_no_gpu_on_the_workers(cluster, infer):
    cluster.keep_workers(2)
    with pytest.raises(countgeo.ClusterError, match=r"worker at tcp://127\.0\.0\.1.* sees 0 GPUs"):
        infer(device="cuda").result()


def test_a_worker_with_another_version(cluster, infer):
    def claim(version):
        import countgeo

        countgeo.__version__ = version

    cluster.keep_workers(2)
    odd = min(cluster.client.nthreads())
    cluster.client.run(claim, "0.0.1", workers=[odd])
    try:
        with pytest.raises(countgeo.ClusterError, match=f"worker at {odd} has 0.0.1"):
            infer().result()
    finally:
        cluster.client.run(claim, countgeo.__version__)


def test_scenes_that_workers_cannot_see(cluster, infer, job):
    cluster.keep_workers(2)
    write_raster(job / "mine.tif", noise(90, 90))
    # To each process this is its own working folder, as a local disk is to each machine.
    with pytest.raises(countgeo.ClusterError, match="cannot see /proc/self/cwd/mine"):
        infer("/proc/self/cwd/mine.tif").result()
    assert not (job / "counts.gpkg").exists()


def test_a_killed_worker_costs_nothing(cluster, infer, calm):
    cluster.keep_workers(2)
    held = hold_at(cluster, 20)
    run = infer()
    until(held)
    cluster.keep_workers(1)
    cluster.turnstile.open()
    assert not run.result().failed
    rig.assert_same_result(run.result().out, calm.out)


def test_every_worker_leaves(cluster, infer, job, calm):
    cluster.keep_workers(1)
    held = hold_at(cluster, calm.tiles_counted * 3 // 4)  # The first task takes half of them.
    run = infer(wait=5)
    until(held)
    journal = job / ".counts.gpkg.work/tiles"
    until(lambda: journal.stat().st_size)  # A result is lost with its worker, until it is fetched.
    cluster.keep_workers(0)
    with pytest.raises(countgeo.ClusterError, match="no workers"):
        run.result()
    assert rig.saved_tiles(job / "counts.gpkg")


def test_the_scheduler_dies(tmp_path, processes, job):
    cluster = rig.Standing(tmp_path, processes)
    with cluster.client:
        cluster.keep_workers(1)
    held = hold_at(cluster, 30)
    client = processes.countgeo("infer", "--config", "job.toml", "--scheduler", cluster.file)
    until(held)
    cluster.scheduler.kill()
    _, stderr = client.communicate(timeout=rig.PATIENCE_S)
    assert client.returncode == 1
    assert "The scheduler has gone" in stderr
    assert "Traceback" not in stderr


def test_a_scheduler_that_is_not_there(job):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        (job / "cut.json").write_text("{")
        for scheduler, message in {
            f"tcp://{address}": "Cannot reach",
            f"tls://{address}": "certificates",
            f"smtp://{address}": "Cannot reach",
            "absent.json": "absent.json is not a scheduler file",
            "cut.json": "cut.json is not a scheduler file",
        }.items():
            with (
                dask.config.set({"distributed.comm.timeouts.connect": "0.5s"}),
                pytest.raises(countgeo.ClusterError, match=message),
            ):
                countgeo.infer("scenes", scheduler=scheduler)
