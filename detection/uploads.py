"""Analyses an uploaded trace or log in a child process, so that no file can stall the server."""

import os
import resource
import subprocess
import sys
import threading
from tempfile import TemporaryFile
from typing import Literal, Protocol

from cluster.errors import Invalid, TooLarge, TooManyAttempts
from cluster.names import check_name

MAX_UPLOAD_BYTES = 256 * 2**20
MAX_MEMORY_BYTES = 2 * 2**30
TIMEOUT_S = 120
_BAD_FILE, _NO_MEMORY = 3, 4  # exit statuses of the child
_slots = threading.BoundedSemaphore(2)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def analyze_upload(upload: Readable, form: Literal["json", "html"], job: str = "upload") -> str:
    """The report of `resihp analyze`. `job` names the job if the file does not. Nothing is kept."""
    check_name(job, "The job's name")
    if not _slots.acquire(blocking=False):
        raise TooManyAttempts("analyses at once", retry_s=10)
    try:
        with TemporaryFile() as copy:
            while piece := upload.read(2**20):
                copy.write(piece)
                if copy.tell() > MAX_UPLOAD_BYTES:
                    raise TooLarge(_use_the_command(f"is over {MAX_UPLOAD_BYTES // 2**20} MiB"))
            copy.seek(0)
            command = [sys.executable, "-P", "-m", __name__, form, job]
            # Each BLAS thread would reserve memory against the limit.
            environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            child = subprocess.run(
                command, stdin=copy, capture_output=True, timeout=TIMEOUT_S, env=environment
            )
    except subprocess.TimeoutExpired:
        raise TooLarge(_use_the_command(f"takes over {TIMEOUT_S} s")) from None
    finally:
        _slots.release()
    if child.returncode == _BAD_FILE:
        raise Invalid(child.stdout.decode())
    if child.returncode == _NO_MEMORY:
        raise TooLarge(_use_the_command("needs too much memory"))
    if child.returncode:
        raise RuntimeError(f"the analysis failed: {child.stderr.decode(errors='replace')[-2_000:]}")
    return child.stdout.decode()


def _use_the_command(problem: str) -> str:
    return f"The file {problem}. Run `resihp analyze` on it instead."


def _analyze_standard_input(form: str, job: str) -> int:
    from detection.analysis import analyze
    from detection.report import to_html, to_json
    from resihp_agent.logs import ReadError, read_file
    from resihp_agent.protocol.lines import RecordError

    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    try:
        analysis = analyze(read_file(sys.stdin.buffer, job))
        status, text = 0, (to_html if form == "html" else to_json)(analysis)
    except (ReadError, RecordError) as error:
        status, text = _BAD_FILE, str(error)
    except MemoryError:
        return _NO_MEMORY
    sys.stdout.buffer.write(text.encode(errors="replace"))
    return status


if __name__ == "__main__":
    os.nice(10)
    sys.exit(_analyze_standard_input(*sys.argv[1:]))
