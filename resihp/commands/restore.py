"""`resihp restore`"""

import argparse
from pathlib import Path

from resihp.bootstrap import load_django, migration_lock, setup_django, sole_server
from resihp_agent.dispatch import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a file that `resihp backup` wrote")


def run(arguments: argparse.Namespace) -> int:
    load_django()
    from resihp.archive import restore_backup

    try:
        with arguments.file.open("rb") as file, sole_server(), migration_lock():
            rows = restore_backup(file)
    except OSError as error:
        raise UsageError(f"cannot read {arguments.file}: {error.strerror}") from None
    setup_django()
    print(f"Restored {rows:,} rows.")
    return 0
