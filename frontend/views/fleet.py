"""The front page: every job, trouble first."""

from collections import defaultdict
from typing import NamedTuple, get_args

from django.db.models import Q, Sum
from django.http import HttpRequest
from django.template.response import TemplateResponse

from cluster.models import Job
from detection.models import IncidentRow, JobHealth
from frontend import listings, status
from frontend.guards import page
from resihp_agent.protocol.description import JobRecord
from scheduling.models import Proposal


class JobLine(NamedTuple):
    job: Job
    record: JobRecord
    health: JobHealth
    status: status.Status
    throughput: float | None  # None when it is not current
    recovered_gpu_hours: float

    @property
    def urgency(self) -> tuple[bool, int, str]:
        tone = get_args(status.Tone).index(self.status.tone)
        return self.job.ended_at is not None, tone, self.job.name


@page
def fleet(request: HttpRequest) -> TemplateResponse:
    incidents = list(listings.open_incidents())
    lines = sorted(_lines(incidents), key=lambda line: line.urgency)
    running = [line for line in lines if line.job.ended_at is None]
    context = {
        "lines": listings.paged(request, lines),
        "running": len(running),
        "troubled": [line.job for line in running if line.status.tone in ("bad", "warn")],
        "healthy": sum(line.status == status.HEALTHY for line in running),
        "stale": sum(line.status == status.STALE for line in running),
        "throughput": _throughput(running),
        "lost": sum(line.health.lost_gpu_hours for line in lines),
        "recovered": sum(line.recovered_gpu_hours for line in lines),
        "simulated": any(line.record.simulated for line in lines),
        "incidents": listings.incidents()[: listings.SHORT_LIST],
        "proposals": listings.proposals()[: listings.SHORT_LIST],
        "pending": listings.pending_proposals()[: listings.SHORT_LIST],
        "ailing": listings.ailing_agents(),
        "server": request.build_absolute_uri("/").rstrip("/"),
    }
    return TemplateResponse(request, "fleet.html", context)


def _lines(incidents: list[IncidentRow]) -> list[JobLine]:
    of_job = defaultdict(list)
    for row in incidents:
        of_job[row.job_id].append(row)
    gains = Proposal.objects.filter(~Q(recovered_gpu_hours=0)).values_list("job")
    recovered = dict(gains.annotate(Sum("recovered_gpu_hours")))
    jobs = Job.objects.select_related("health")
    lines = []
    for job in jobs.defer("health__profile_body", "health__findings_body"):
        health = listings.health_of(job)
        state = status.of_job(job, health, of_job[job.pk])
        throughput = status.current_throughput(job, health, state)
        lines.append(JobLine(job, job.record, health, state, throughput, recovered.get(job.pk, 0)))
    return lines


def _throughput(lines: list[JobLine]) -> float | None:
    """Against healthy, with each job weighed by its devices."""
    known = [(x.throughput, x.record.world_size or 1) for x in lines if x.throughput is not None]
    return sum(share * n for share, n in known) / sum(n for _, n in known) if known else None
