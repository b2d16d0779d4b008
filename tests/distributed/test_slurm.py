"""scripts/train.slurm under a real Slurm, whose two nodes are both this machine on loopback."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from tests.distributed.test_commands import OFF_GPU, free_port
from tests.support import ROOT, flags, keys, read_metrics, run_python, small_job

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)),
        reason="needs root and Slurm: apt install munge slurmctld slurmd slurm-client",
    ),
]

# As at some sites, a task is bound to as many cores as it asked for.
SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
TaskPluginParam=autobind=threads
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
GresTypes=gpu
NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 CPUs={cpus} Port={ports[1]}
NodeName=b NodeHostname=localhost NodeAddr=127.0.0.1 CPUs={cpus} Port={ports[2]}
PartitionName=all Nodes=a,b Default=YES
"""


def wait_until(condition, log):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, log.read_text()[-4000:]
        time.sleep(0.5)


@pytest.fixture
def slurm(tmp_path):
    """Start a cluster, and give a function that runs one of its commands."""
    folder, ports = tmp_path / "slurm", [free_port() for _ in range(3)]
    folder.mkdir()
    (folder / "slurm.conf").write_text(
        SETTINGS.format(folder=folder, ports=ports, cpus=os.cpu_count())
    )
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    env = os.environ | OFF_GPU | {"SLURM_CONF": str(folder / "slurm.conf")}
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]

    def run(*command, **more):
        done = subprocess.run(command, env=env | more, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + (folder / "log").read_text()[-4000:]
        return done.stdout.strip()

    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=env, stdout=log, stderr=log)
            stack.callback(daemon.wait, 60)
            stack.callback(daemon.terminate)

        start("munged", "--foreground", "--force", *munge)
        wait_until((folder / "munge.socket").exists, folder / "log")
        start("slurmctld", "-D")
        for node in "ab":
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: run("sinfo", "-h", "-o", "%D %t") == "2 idle", folder / "log")
        yield run
        run("scancel", "--user=root")
        wait_until(lambda: not run("squeue", "-h"), folder / "log")


def test_a_job_saves_before_its_time_limit_and_resumes_when_requeued(slurm, tmp_path):
    job = small_job(tmp_path, keys(batch=4, checkpoint__enable=True, training__steps=100_000))
    job |= keys(model__n_layers=1, lr_scheduler__total_steps=100_000, checkpoint__interval=100_000)
    log = tmp_path / "job.log"
    log.touch()
    options = ["--parsable", "--nodes=2", "--gpus-per-node=0", "--time=600", f"--output={log}"]
    env = {"CONFIG_FILE": os.devnull, "NGPU": "1", "PYTHON": sys.executable}
    env |= {"MASTER_PORT": str(free_port()), "TMPDIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    number = slurm("sbatch", *options, "scripts/train.slurm", *flags(job), **env)

    def state():
        return slurm("squeue", "-h", "--states=all", "-o", "%T", f"--job={number}")

    wait_until(lambda: " 2/100000" in log.read_text(), log)
    torchrun = int((tmp_path / f"torchrun-{number}.pid").read_text())
    assert os.sched_getaffinity(torchrun) == os.sched_getaffinity(0)
    slurm("scontrol", "update", f"JobId={number}", "TimeLimit=20")  # the warning is now due
    wait_until(lambda: state() not in ("RUNNING", "COMPLETING"), log)
    assert state() == "COMPLETED" and "got SIGUSR1: saving step" in log.read_text()
    saved = read_metrics(tmp_path / "run")[-1]["step"]
    assert os.listdir(tmp_path / "run/checkpoint") == [f"step-{saved}"]

    slurm("scontrol", "requeue", number)
    slurm("scontrol", "update", f"JobId={number}", "TimeLimit=600")
    wait_until(lambda: f" {saved + 3}/100000" in log.read_text(), log)
    assert f"after step {saved} " in log.read_text()
    slurm("scancel", number)
    wait_until(lambda: state() == "CANCELLED", log)
    lines = read_metrics(tmp_path / "run")
    assert f"step-{lines[-1]['step']}" in os.listdir(tmp_path / "run/checkpoint")
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))

    alone = keys(batch=8, training__steps=3, job__dump_folder=tmp_path / "alone")
    assert run_python("train.py", *flags(job | alone)).returncode == 0
    for ours, theirs in zip(lines, read_metrics(tmp_path / "alone"), strict=False):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
