"""Scratch PostgreSQL and Redis servers on loopback, which a test may stop and start."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import redis

from tests.support.server import DEADLINE_S, free_port, wait_for
from tests.support.services import require


class _Backend:
    options = {}

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self.command, **quiet, **self.options)
        wait_for(self._answers, f"{self.command[0]} to start", every_s=0.05)

    def crash(self):
        self.process.send_signal(self.crash_signal)
        self.process.wait(DEADLINE_S)

    def restart(self):
        self.crash()
        self.start()


class Postgres(_Backend):
    crash_signal = signal.SIGQUIT  # no checkpoint: the next start recovers from the log

    def __init__(self, folder):
        folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb = shutil.which(
            "initdb", path=os.pathsep.join([*os.get_exec_path(), *map(str, folders)])
        )
        require(initdb, "PostgreSQL")
        self.options = {"cwd": folder}
        if os.geteuid() == 0:  # it refuses to run as root
            self.options["user"] = "nobody"
            shutil.chown(folder, "nobody")
        setup = [
            initdb,
            "--username=resihp",
            "--auth=trust",
            "--encoding=UTF8",
            "--no-sync",
            "data",
        ]
        subprocess.run(setup, check=True, capture_output=True, **self.options)
        port = free_port()
        postgres = Path(initdb).with_name("postgres")
        self.command = [postgres, "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        self.url = f"postgresql://resihp@127.0.0.1:{port}/postgres"

    def _answers(self):
        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return False
        return True


class Redis(_Backend):
    crash_signal = signal.SIGKILL

    def __init__(self, folder):
        require(shutil.which("redis-server"), "Redis")
        port = str(free_port())
        self.options = {"cwd": folder}
        self.command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
        self.url = f"redis://127.0.0.1:{port}"

    def _answers(self):
        try:
            with redis.Redis.from_url(self.url) as client:
                return client.ping()
        except redis.RedisError:
            return False


@contextmanager
def running(kind):
    with tempfile.TemporaryDirectory() as folder:
        backend = kind(folder)
        backend.start()
        try:
            yield backend
        finally:
            backend.crash()
