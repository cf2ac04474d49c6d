"""Finds the real traces, logs and scenarios, which are no part of the project."""

import os
import sys
from pathlib import Path


def reference_dir() -> Path:
    default = Path(__file__).resolve().parents[2] / "shared"
    folder = Path(os.environ.get("RESIHP_REFERENCE_DIR", default))
    if not (folder / "data").is_dir():
        print(f"Skipped: no reference data in {folder}; set RESIHP_REFERENCE_DIR.")
        sys.exit(0)
    return folder
