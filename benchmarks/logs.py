"""Peak memory and speed of `resihp analyze` on large files that this program writes."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

LIMIT_MB = 300
_TIMER = "55:     optimizer-copy-main-to-model-params ............: (0.22, 1.03)\n"


def megatron(timer_lines: int) -> Iterator[str]:
    dice = random.Random(0)
    for step in count(1):
        yield (
            f"55:  [2025-03-01 00:00:00.000000] iteration {step:8}/ 9999999 | consumed samples:"
            f" {336 * step:12} | elapsed time per iteration (ms): {dice.gauss(1400, 10):.1f} |"
            " learning rate: 4.000000E-05 | global batch size:   336 | lm loss: 2.217231E+00 |"
            " loss scale: 1.0 | grad norm: 1.486 | number of skipped iterations:   0 |\n"
        ) + _TIMER * timer_lines


def endless_line() -> Iterator[str]:
    yield next(megatron(0))
    while True:
        yield "x" * 2**16


FILES: dict[str, Callable[[], Iterator[str]]] = {
    "timers": lambda: megatron(timer_lines=12),
    "steps-only": lambda: megatron(timer_lines=0),
    "endless-line": endless_line,
}


def write(path: Path, pieces: Iterator[str], size_bytes: int) -> None:
    with path.open("w") as stream:
        while size_bytes > 0:
            size_bytes -= stream.write(next(pieces))


def measure(*arguments: str | Path) -> tuple[bytes, float, float]:
    """The output, peak resident megabytes and CPU seconds of a Python process."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return output, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--only", choices=FILES)
    options = parser.parse_args()
    print("file          samples  peak MB  CPU s")
    worst_mb = 0.0
    for name in [options.only] if options.only else FILES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "train.log"
            write(path, FILES[name](), options.megabytes * 10**6)
            report, peak_mb, cpu_s = measure("-m", "resihp", "analyze", path, "--json")
        samples = json.loads(report)["jobs"][0]["steps"]
        print(f"{name:12} {samples:8} {peak_mb:8.0f} {cpu_s:6.0f}", flush=True)
        worst_mb = max(worst_mb, peak_mb)
    return int(worst_mb >= LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
