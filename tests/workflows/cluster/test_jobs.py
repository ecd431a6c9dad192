"""The files in workflows/jobs, run as their users would run them. tests/slurm runs SLURM's."""

import configparser
import json
import os
import shlex
import shutil
import subprocess

import pytest

import countgeo
from tests.workflows import rig
from tests.workflows.rig import copy_job, run_cli, until


def test_cron(job, calm):
    line = copy_job("crontab", job, {"/srv/countgeo": str(job)}).read_text().splitlines()[-1]
    *_, command = line.split(maxsplit=5)
    subprocess.run(command, shell=True, check=True, cwd="/", env={"PATH": os.defpath})
    assert json.loads((job / "summary.json").read_text())["count"] == pytest.approx(calm.count)
    assert "\x1b" not in (job / "countgeo.log").read_text()


def test_systemd(job, calm):
    units = [
        copy_job("countgeo.service", job, {"/srv/countgeo": str(job)}),
        copy_job("countgeo.timer", job, {}),
    ]
    service = configparser.ConfigParser()
    service.read(units[0])
    _, *arguments = shlex.split(service["Service"]["ExecStart"])
    assert json.loads(run_cli(*arguments).stdout)["count"] == calm.count
    if shutil.which("systemd-analyze"):
        verdict = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True)
        assert verdict.returncode == 0
        assert b"countgeo" not in verdict.stderr


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_standing_cluster_with_tls(job, processes, calm):
    script = copy_job("dask-cluster.sh", job, {"port=8786": "port=0", "worker=8": "worker=1"})
    subprocess.run([script, "keys"], check=True, capture_output=True)
    scheduler = processes.start(script, "scheduler", "127.0.0.1")
    worker = processes.start(script, "worker", "127.0.0.1", "")
    until(lambda: len(rig.listening(worker)) >= 3)  # Its nanny, itself and its web server.
    subprocess.run([script, "infer"], check=True)
    rig.assert_same_result("counts.gpkg", calm.out)
    rig.assert_admits_no_stranger(rig.listening(scheduler) + rig.listening(worker))


class TestSlurmWithoutSlurm:
    @pytest.fixture
    def sbatch(self, job, monkeypatch):
        """Stands in for sbatch. It keeps the script that it is given, and refuses it."""
        pytest.importorskip("dask_jobqueue")
        (job / "sbatch").write_text("#!/bin/sh\ncat > script.sh; echo 'no such queue' >&2; exit 1")
        (job / "sbatch").chmod(0o755)
        monkeypatch.setenv("PATH", f"{job}:{os.environ['PATH']}")

    def test_the_workers_job_script(self, job, sbatch):
        settings = copy_job("slurm-workers.toml", job, {'# interface = "ib0"': 'interface = "lo"'})
        with pytest.raises(countgeo.ClusterError, match=r"SLURM refuses.*no such queue"):
            countgeo.infer("scenes", "it's $here/counts.gpkg", slurm=settings)
        script = (job / "script.sh").read_text()
        for directive in ("--gres=gpu:1", "-t 04:00:00", "--cpus-per-task=8", "-p gpu"):
            assert f"#SBATCH {directive}\n" in script
        command = shlex.split(script.splitlines()[-1])
        assert command[3].startswith("tls://127.0.0.1:")
        assert f"--tls-key={job}/it's $here/.counts.gpkg.work/keys/key.pem" in command
        assert "--nworkers" not in command

    @pytest.mark.parametrize("line", ["processes = 4", "partition = 'gpu'"])
    def test_a_setting_that_cannot_be_used(self, job, sbatch, line):
        settings = copy_job(
            "slurm-workers.toml", job, {'# interface = "ib0"': f"interface = 'lo'\n{line}"}
        )
        with pytest.raises(countgeo.InputError, match=f"slurm-workers.toml.*{line.split()[0]}"):
            countgeo.infer("scenes", slurm=settings)
