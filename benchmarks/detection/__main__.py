import argparse

from benchmarks.detection import real_traces, sensitivity, speed
from benchmarks.reference import reference_dir

PARTS = {"speed": speed, "real": real_traces, "simulated": sensitivity}

parser = argparse.ArgumentParser(prog="python -m benchmarks.detection")
parser.add_argument("--only", choices=PARTS, help="run one part")
parser.add_argument("--healthy-steps", type=int, default=100_000)
parser.add_argument("--faults", type=int, default=200, help="of each size")
parser.add_argument("--log-megabytes", type=int, default=1_000)
arguments = parser.parse_args()
for name, part in PARTS.items():
    if arguments.only in (None, name):
        part.report(reference_dir(), arguments)
