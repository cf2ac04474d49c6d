#!/usr/bin/env python3
"""Django's commands and resihp's own, in a checkout."""

import os
import sys

from resihp.cli import COMMANDS, main

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        sys.exit(main())
    from django.core.management import execute_from_command_line

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "resihp.settings")
    execute_from_command_line(sys.argv)
