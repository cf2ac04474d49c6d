"""The detector's CPU time on a very large job, and `resihp analyze` on a very long log."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.detection.simulation import Fault, Setup, SimulatedJob
from benchmarks.detection.workloads import pack, read_lengths
from detection.core.detector import Detector

LOG_LINE = (
    " [2025-01-01 00:00:00] iteration {step:8d}/99999999 | consumed samples: {samples:12d} | "
    "elapsed time per iteration (ms): {ms:.1f} | learning rate: 3.000000E-04 | "
    "global batch size:   256 | lm loss: 2.123456E+00 | loss scale: 1.0 | grad norm: 0.512 | "
    "number of skipped iterations:   0 | number of nan iterations:   0 |\n"
)


def report(reference: Path, arguments: argparse.Namespace) -> None:
    _long_log(arguments.log_megabytes)  # first, since a child starts with its parent's peak memory
    _large_job(reference)


def _large_job(reference: Path) -> None:
    setup = Setup(tp=8, pp=16, dp=128, micro_batches=32, layers=5, every_rank=True, extras=True)
    job = SimulatedJob(setup, pack(read_lengths(reference, "prolong"), 32_768), seed=0)
    job.faults = [Fault("device", 1.3, rank=77, start=30)]
    detector, costs_s = Detector(job.record), []
    for table in job.run(50):
        began_s = time.process_time()
        detector.judge(table)
        costs_s.append(time.process_time() - began_s)
    print(
        f"{job.devices:,} ranks: {np.median(costs_s[10:]):.3f} CPU-s a step, "
        f"{max(costs_s):.2f} once to calibrate; snapshot {len(detector.snapshot()) / 1e6:.1f} MB"
    )


def _long_log(megabytes: int) -> None:
    steps = megabytes * 10**6 // len(LOG_LINE.format(step=1, samples=1, ms=1500))
    random = np.random.default_rng(0)
    with tempfile.NamedTemporaryFile("w", suffix=".log") as log:
        for step in range(1, steps + 1):
            ms = random.normal(1500, 10) * (1.3 if step % 100_000 > 99_000 else 1)
            log.write(LOG_LINE.format(step=step, samples=256 * step, ms=ms))
        log.flush()
        command = [sys.executable, "-m", "resihp", "analyze", log.name]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{megabytes:,} MB log of {steps:,} steps: {used.ru_utime + used.ru_stime:.0f} CPU-s, "
        f"{used.ru_maxrss / 1024:.0f} MB at most; {output.splitlines()[0].split(': ')[-1]}"
    )
