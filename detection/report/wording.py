"""The sentences that the text and HTML reports share."""

from detection.analysis import JobAnalysis
from detection.core.phrases import KIND_TITLES, advice, name_some
from detection.core.verdicts import Finding, Incident

MAX_INCIDENTS = 50
NO_STEPS = "The file holds no steps."

_TITLES: dict[str, str] = {
    **{str(kind): text for kind, text in KIND_TITLES.items()},
    "sequence_imbalance": "Sequence imbalance",
    "stage_imbalance": "Stage imbalance",
    "gc_pauses": "GC pauses",
    "periodic_pause": "Periodic pause",
}


def title(kind: str) -> str:
    return _TITLES[kind]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def headline(job: JobAnalysis) -> str:
    if not job.incidents:
        unsure = job.state != "healthy"
        return f"No incident so far: {job.state.replace('_', ' ')}." if unsure else "No incident."
    still_open = sum(incident.end_step is None for incident in job.incidents)
    ending = f"{still_open} still open" if still_open else "none still open"
    return f"{count(len(job.incidents), 'incident')}, {ending}."


def facts(job: JobAnalysis) -> list[tuple[str, str]]:
    record, profile = job.job, job.profile
    samples = f"{count(job.steps, 'sample')} in {count(job.attempts, 'attempt')}"
    rows = [("Steps", samples + (" (simulated)" if record.simulated else ""))]
    if record.world_size:
        degrees = {"TP": record.tp, "CP": record.cp, "PP": record.pp, "DP": record.dp}
        layout = " x ".join(f"{name}{degree}" for name, degree in degrees.items() if degree)
        rows.append(("Layout", f"{layout}, {count(record.world_size, 'GPU')}"))
    if profile:
        rows.append(("Evidence", profile.evidence))
        errors = {"step": profile.step_mape, "micro-batch": profile.micro_batch_mape}
        if known := [f"{e:.1%} a {name}" for name, e in errors.items() if e is not None]:
            rows.append(("Prediction error", ", ".join(known)))
        if profile.state_reason:
            rows.append(("Note", profile.state_reason))
    if job.slowdown:
        cause = job.slowdown.main_cause
        why = f", mainly from {title(cause).lower().replace('gc', 'GC')}" if cause else ""
        rows.append(("Job slowdown", f"{job.slowdown.factor:.2f}x{why}"))
    return rows


def incident_facts(incident: Incident, attempts: int) -> list[tuple[str, str]]:
    end = "still open" if incident.end_step is None else f"over at {incident.end_step:,}"
    attempt = f"attempt {incident.attempt}, " if attempts > 1 else ""
    when = f"{attempt}from step {incident.onset_step:,}, raised at {incident.detected_step:,}"
    rows = [("When", f"{when}, {end}")]
    if incident.ranks:
        where = [name_some("rank", incident.ranks, shown=16)]
        where += [name_some("node", incident.nodes, shown=8)] if incident.nodes else []
        rows.append(("Where", "; ".join(where)))
    evidence = " ".join(incident.evidence.reasons)
    return [*rows, ("Cost", _cost(incident)), ("Evidence", evidence), ("Advice", advice(incident))]


def finding_facts(finding: Finding) -> list[tuple[str, str]]:
    return [("Cost", _cost(finding)), ("Advice", finding.advice)]


def _cost(item: Incident | Finding) -> str:
    hours = item.lost_gpu_hours
    amount = f"{hours:,.0f}" if hours >= 100 else f"{hours:.3f}" if hours < 1 else f"{hours:.1f}"
    return f"{item.step_share:.1%} of step time, {amount} GPU-hours"


def shown_incidents(job: JobAnalysis) -> tuple[list[Incident], str]:
    """The incidents to write out, and a sentence about any others."""
    rest = len(job.incidents) - MAX_INCIDENTS
    return job.incidents[:MAX_INCIDENTS], f"{rest:,} more are in the JSON report." * (rest > 0)
