"""Measures the running plan against its prediction, and counts what it has won back."""

from datetime import datetime
from statistics import median

from django.db import transaction
from django.db.models import QuerySet

from cluster.models import Job
from detection.models import StepSummary
from scheduling.core import verification
from scheduling.core.lifecycle import State
from scheduling.models import Proposal
from scheduling.transitions import move, note, slim

BASELINE_SAMPLES = 20


def advance(job: Job, now: datetime) -> None:
    running = job.proposals.filter(
        generation=job.generation, state__in=(State.APPLIED, State.VERIFIED)
    )
    proposal = slim(running).first()
    if proposal is None:
        return
    if proposal.measured_step_s is None:
        _verify(proposal, now)
    else:
        _credit(proposal)


def _steps(proposal: Proposal) -> QuerySet[StepSummary]:
    return proposal.job.summaries.filter(pause="")


def _verify(proposal: Proposal, now: datetime) -> None:
    since = _steps(proposal).filter(at__gte=proposal.decided_at, generation=proposal.generation)
    window = slice(
        verification.SETTLING_SAMPLES, verification.SETTLING_SAMPLES + verification.MOST_SAMPLES
    )
    steps_s = list(since.order_by("at", "sample").values_list("observed_s", flat=True)[window])
    if len(steps_s) < verification.FEWEST_SAMPLES:
        return
    option = proposal.option
    baseline_s = _baseline_s(proposal) if option.gain else None
    outcome = verification.assess(steps_s, verification.acceptable_step_s(option, baseline_s))
    if outcome == "undecided":
        return
    step_s = median(steps_s)
    measured = {
        "baseline_step_s": baseline_s,
        "measured_step_s": step_s,
        "measured_gain": baseline_s / step_s if baseline_s else None,
    }
    reason = f"Steps take {step_s:.3g} s, against {option.step_s:.3g} s predicted"
    reason += f" and {baseline_s:.3g} s before." if baseline_s else "."
    if outcome == "verified":
        move(proposal, State.VERIFIED, now, reason, **measured)
        return
    with transaction.atomic():
        reason = f"It fell short. {reason}"
        Proposal.objects.filter(pk=proposal.pk).update(
            fell_short=True, state_reason=reason, **measured
        )
        note(proposal, "proposal.fell_short", reason)


def _baseline_s(proposal: Proposal) -> float | None:
    """The last steps before the switch, of those that the faults had already slowed."""
    before = _steps(proposal).filter(attempt=proposal.attempt, at__lte=proposal.applied_at)
    before = before.exclude(generation=proposal.generation)
    onset = max((row.incident.onset_step for row in proposal.incidents.all()), default=0)
    recent = before.order_by("-at", "-sample").values_list("step", "observed_s")[:BASELINE_SAMPLES]
    steps_s = [observed_s for step, observed_s in recent if step >= onset]
    return median(steps_s) if steps_s else None


def _credit(proposal: Proposal) -> None:
    """Each step saves what it took before less what it takes now, but no more than was lost."""
    job, option = proposal.job, proposal.option
    if not (proposal.baseline_step_s and proposal.measured_step_s and option.step_s):
        return
    if job.steps == proposal.credited_samples:
        return
    healthy_s = option.kept * option.step_s
    saved_s = max(0.0, proposal.baseline_step_s - max(proposal.measured_step_s, healthy_s))
    if proposal.credited_samples is None:
        samples = (
            _steps(proposal).filter(at__gte=proposal.decided_at, generation=job.generation).count()
        )
    else:
        samples = job.steps - proposal.credited_samples
    gpu_hours = samples * saved_s * (job.record.world_size or 1) / 3_600
    Proposal.objects.filter(pk=proposal.pk).update(
        credited_samples=job.steps, recovered_gpu_hours=proposal.recovered_gpu_hours + gpu_hours
    )
