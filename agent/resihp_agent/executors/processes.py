"""The launcher that a supervisor started, and the workers under it. Linux only."""

import os
import signal
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path


class Launcher:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(command, env={**os.environ, **variables})

    @property
    def status(self) -> int | None:
        """As a shell would give it. None while the launcher runs."""
        code = self._process.poll()
        return 128 - code if code is not None and code < 0 else code

    def signal_workers(self, number: int) -> bool:
        """Not the launcher, which would kill them 30 s later, nor their data loaders.

        Does nothing until all of them handle the signal, since it would kill one that does not.
        """
        workers = self._family(down_to_workers=True)
        workers = [pid for pid in workers if _is_worker(pid)]
        if not workers or not all(_handles(pid, number) for pid in workers):
            return False
        for pid in workers:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return True

    def stop(self, grace_s: float) -> None:
        if self.status is not None:
            return
        # Workers have sessions of their own. A handle stays safe to use when its pid is reused.
        handles = []
        for pid in self._family(down_to_workers=False):
            with suppress(OSError):
                handles.append(os.open(f"/proc/{pid}", os.O_RDONLY))
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        for handle in handles:
            with suppress(OSError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
            os.close(handle)
        self._process.kill()
        self._process.wait()

    def _family(self, down_to_workers: bool) -> list[int]:
        children = defaultdict(list)
        for entry in Path("/proc").glob("[0-9]*"):
            children[_status(int(entry.name), "PPid")].append(int(entry.name))
        family = [self._process.pid]
        for pid in family:
            if not (down_to_workers and _is_worker(pid)):
                family += children[str(pid)]
        return family


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _status(pid: int, field: str) -> str:
    return _read(pid, "status").partition(f"\n{field}:\t")[2].partition("\n")[0]


def _is_worker(pid: int) -> bool:
    return "\0TORCHELASTIC_RUN_ID=" in "\0" + _read(pid, "environ")


def _handles(pid: int, number: int) -> bool:
    return bool(int(_status(pid, "SigCgt") or "0", 16) >> (number - 1) & 1)
