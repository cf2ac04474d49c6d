"""The report for a terminal."""

import textwrap

from detection.analysis import Analysis, JobAnalysis
from detection.report import wording

WIDTH = 100


def to_text(analysis: Analysis) -> str:
    return "\n\n".join(map(_job, analysis.jobs)) or wording.NO_STEPS


def _job(job: JobAnalysis) -> str:
    blocks = [_block(f"{job.job.job}: {wording.headline(job)}", wording.facts(job))]
    incidents, rest = wording.shown_incidents(job)
    for incident in incidents:
        rows = wording.incident_facts(incident, job.attempts)
        blocks.append(_block(f"INCIDENT  {wording.title(incident.kind)}. {incident.summary}", rows))
    blocks += [rest] if rest else []
    for finding in job.findings:
        rows = wording.finding_facts(finding)
        blocks.append(_block(f"FINDING  {wording.title(finding.kind)}. {finding.summary}", rows))
    return "\n\n".join(blocks)


def _block(heading: str, rows: list[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in rows) + 4
    lines = [_wrap(heading, "", "  ")]
    lines += [_wrap(value, f"  {name}".ljust(width), " " * width) for name, value in rows]
    return "\n".join(lines)


def _wrap(text: str, first: str, later: str) -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )
