"""What the commands that change stored state have in common."""

import argparse
import getpass
import os
from collections.abc import Iterable, Sequence

from cluster.errors import Refused
from resihp.bootstrap import setup_django
from resihp_agent.dispatch import UsageError


def run_action(arguments: argparse.Namespace) -> int:
    """Call the `action` that the chosen verb set as its default."""
    setup_django()
    try:
        arguments.action(arguments)
    except Refused as error:
        raise UsageError(str(error)) from None
    return 0


def actor() -> str:
    try:
        return f"shell:{getpass.getuser()}"
    except (KeyError, OSError):  # a container's user may have no name
        return f"shell:{os.getuid()}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
