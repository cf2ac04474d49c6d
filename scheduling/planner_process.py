"""Planning runs in a child process, so that it never stalls ingest or pages."""

import os
import subprocess
import sys
import tempfile
import time

import msgspec

from scheduling.core.judgement import Judgement, judge
from scheduling.core.situation import Situation

TIMEOUT_S = 300.0


class PlannerFailed(Exception):
    """The child crashed or overran."""


class PlannerProcess:
    """One question, answered through unnamed files so that neither side waits for the other."""

    def __init__(self, situation: Situation) -> None:
        self._answer, self._errors = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._deadline = time.monotonic() + TIMEOUT_S
        with tempfile.TemporaryFile() as question:
            question.write(msgspec.msgpack.encode(situation))
            question.seek(0)
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=question,
                stdout=self._answer,
                stderr=self._errors,
                env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            )

    @property
    def finished(self) -> bool:
        return self._child.poll() is not None or time.monotonic() > self._deadline

    def result(self) -> Judgement:
        """Call it once, when finished."""
        try:
            if self._child.poll() is None:
                raise PlannerFailed(f"it took over {TIMEOUT_S:.0f} s")
            self._answer.seek(0)
            self._errors.seek(0)
            if self._child.returncode:
                complaint = self._errors.read().decode(errors="replace").strip()
                raise PlannerFailed(complaint or f"it ended with status {self._child.returncode}")
            return msgspec.msgpack.decode(self._answer.read(), type=Judgement)
        finally:
            self.stop()

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()
        self._answer.close()
        self._errors.close()


if __name__ == "__main__":
    os.nice(5)
    asked = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Situation)
    sys.stdout.buffer.write(msgspec.msgpack.encode(judge(asked)))
