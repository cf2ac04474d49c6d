"""`resihp backup`"""

import argparse
import os
from pathlib import Path
from tempfile import NamedTemporaryFile

from django.db import DatabaseError

from resihp.bootstrap import load_django
from resihp_agent.dispatch import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="it holds secrets, so only you may read it")


def run(arguments: argparse.Namespace) -> int:
    load_django()  # and no migration, so that a backup can be taken before an upgrade
    from resihp.archive import write_backup

    try:
        # An earlier backup of this name is replaced only by a whole one.
        with NamedTemporaryFile(dir=arguments.file.parent, delete=False) as partial:
            try:
                rows = write_backup(partial)
                partial.flush()
                os.fsync(partial.fileno())
                Path(partial.name).replace(arguments.file)
            finally:
                Path(partial.name).unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {arguments.file}: {error.strerror}") from None
    except DatabaseError as error:
        raise UsageError(f"cannot read the database: {error}") from None
    print(f"Wrote {rows:,} rows to {arguments.file}.")
    return 0
