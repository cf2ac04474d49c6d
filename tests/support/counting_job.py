"""A launcher and a worker that stand in for torchrun and a trainer, and start at once.

    counting_job.py FOLDER

The worker notes each launch in FOLDER. On SIGUSR1 it saves and exits with status 0, as Megatron
does. Files in FOLDER change that: `deaf`, `forgetful`, `finish` and `breaks-at-N`.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def launch():
    environment = os.environ | {"TORCHELASTIC_RUN_ID": "none"}
    worker = subprocess.Popen([sys.executable, "-S", *sys.argv], env=environment)
    signal.signal(signal.SIGTERM, lambda *_: worker.terminate())
    return worker.wait()


def save(folder):
    step = time.monotonic_ns() // 1_000_000
    (folder / f"checkpoints/step-{step}").mkdir(parents=True, exist_ok=True)
    (folder / f"checkpoints/step-{step}/.metadata").touch()


def work(folder):
    signals = []
    signal.signal(signal.SIGUSR1, lambda *_: signals.append(True))
    known = {k: v for k, v in os.environ.items() if k.startswith(("PET_", "RESIHP_", "SLURM"))}
    with (folder / "launches.jsonl").open("a") as launches:
        launches.write(json.dumps(known | {"pid": os.getpid(), "argv": sys.argv[2:]}) + "\n")
    attempt = os.environ.get("RESIHP_ATTEMPT") or os.environ.get("SLURM_RESTART_COUNT", "0")
    while not (folder / "finish").exists():
        if (folder / f"breaks-at-{attempt}").exists():
            return 3
        if signals and not (folder / "deaf").exists():
            if not (folder / "forgetful").exists():
                save(folder)
            break
        time.sleep(0.05)
    return 0


if __name__ == "__main__":
    sys.exit(work(Path(sys.argv[1])) if "TORCHELASTIC_RUN_ID" in os.environ else launch())
