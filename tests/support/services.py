import os

import pytest


def require(present, what):
    """Skip where a service or program is missing, except in CI, where that is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not available")
