"""A real Slurm of four nodes on this machine, with its own key, ports and folders."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.agent import eventually, short_directory
from tests.support.server import free_port
from tests.support.services import require

NODES = ("n1", "n2", "n3", "n4")
_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=2
ReturnToService=2
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@contextmanager
def _serving(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def _all_idle():
    listing = subprocess.run(["sinfo", "-hN", "-o%T"], capture_output=True, text=True)
    return listing.stdout.split() == ["idle"] * len(NODES)


@contextmanager
def running_slurm(monkeypatch):
    """Slurm's commands in this process and its children talk to this cluster."""
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    require(all(map(shutil.which, programs)) and os.getuid() == 0, "Slurm, run as root,")
    with short_directory() as folder, ExitStack() as stack:
        folder.chmod(0o755)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "munge.key").chmod(0o600)
        host = socket.gethostname().partition(".")[0]
        nodes = "\n".join(
            f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=1"
            for name in NODES
        )
        (folder / "slurm.conf").write_text(
            _CONFIGURATION.format(
                host=host, port=free_port(), user=getpass.getuser(), folder=folder, nodes=nodes
            )
        )
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(_serving("munged", "-F", f"--socket={folder}/munge.sock", *files))
        eventually((folder / "munge.sock").exists)
        stack.enter_context(_serving("slurmctld", "-D"))
        for name in NODES:
            stack.enter_context(_serving("slurmd", "-D", "-N", name))
        eventually(_all_idle)
        try:
            yield
        finally:
            run("scancel", "--partition=all")
            eventually(lambda: not run("squeue", "-h"))
            print((folder / "slurmctld.log").read_text()[-1500:])
