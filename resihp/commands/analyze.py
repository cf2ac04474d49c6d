"""`resihp analyze`: replays a trace or log through the detector, with no server or database."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from detection.analysis import analyze
from detection.core.verdicts import Sensitivity
from detection.report import to_html, to_json, to_text
from resihp_agent.dispatch import UsageError
from resihp_agent.logs import ReadError, read_file
from resihp_agent.protocol.lines import RecordError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", help="a trace, a training log or a table of step times; - for standard input"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a self-contained report with charts"
    )
    parser.add_argument("--job", help="a name for the job, if the file gives none")
    parser.add_argument("--sensitivity", choices=get_args(Sensitivity), default="normal")


def run(arguments: argparse.Namespace) -> int:
    source = sys.stdin.buffer if arguments.file == "-" else arguments.file
    if arguments.html and arguments.html.resolve() == Path(arguments.file).resolve():
        raise UsageError("--html names the input file, which it would overwrite")
    try:
        analysis = analyze(read_file(source, arguments.job), arguments.sensitivity)
    except (ReadError, RecordError) as error:
        raise UsageError(f"{arguments.file}: {error}") from None
    print(to_json(analysis) if arguments.json else to_text(analysis))
    if arguments.html:
        try:
            arguments.html.write_text(to_html(analysis), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {arguments.html}: {error.strerror}") from None
    return 0
