"""Parts for testing the executors."""

import json
import sys
from pathlib import Path

from resihp_agent.protocol.commands import Restart
from resihp_agent.protocol.records import CommandResult
from tests.support import counting_job
from tests.support.agent import eventually

COUNTING_JOB = [sys.executable, "-S", str(Path(counting_job.__file__))]


def restart(**changes):
    fields = {"id": 7, "job": "job", "attempt": 0, "generation": 1, "tp": 1, "pp": 1, "dp": 1}
    return Restart(**fields | changes)


def launches(folder, count=0):
    """The environments of the counting job's workers, once there are at least `count`."""
    path = folder / "launches.jsonl"
    eventually(lambda: len(path.read_text().splitlines() if path.exists() else []) >= count, 120)
    return [json.loads(line) for line in path.read_text().splitlines()]


def outcome(server, command=7):
    """The result that settles a command."""

    def settled():
        results = server.of_type(CommandResult)
        return [r for r in results if r.command == command and r.status != "progress"]

    return eventually(settled, 180)[0]


def is_running(launch):
    return Path(f"/proc/{launch['pid']}").exists()
