import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_dir():
    """The folder of real traces, logs and scenarios, which is no part of the project."""
    default = Path(__file__).resolve().parents[2] / "shared"
    folder = Path(os.environ.get("RESIHP_REFERENCE_DIR", default))
    if not (folder / "data").is_dir():
        pytest.skip(f"no reference data in {folder}; set RESIHP_REFERENCE_DIR")
    return folder
