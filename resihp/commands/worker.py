"""`resihp worker`"""

import argparse

from django.db import connection

from resihp.bootstrap import load_django, setup_django
from resihp.process import background
from resihp_agent.dispatch import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    load_django()
    if connection.vendor != "postgresql":
        raise UsageError("more workers need PostgreSQL: set DATABASE_URL. `resihp serve` runs one")
    setup_django()
    with background(with_worker=True) as stop:
        print("resihp worker is running", flush=True)
        stop.wait()
    return 0
