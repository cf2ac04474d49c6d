"""Nodes: their history across jobs, and taking one out of use."""

from django.db.models import Count, Sum
from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from django.template.response import TemplateResponse
from django.urls import reverse

from cluster import nodes as services
from cluster.errors import Conflict
from cluster.models import AuditEntry, Node, Presence
from detection import devices, history
from frontend import fields, listings
from frontend.guards import Done, action, page
from scheduling.services import ask_what_if

MAX_OFFENDERS = 10


@page
def nodes(request: HttpRequest) -> TemplateResponse:
    search = fields.text(request.GET, "q")
    rows = listings.ailing_agents() if request.GET.get("agents") else Node.objects.order_by("name")
    context = {
        "nodes": listings.paged(request, rows.filter(name__icontains=search)),
        "search": search,
        "counts": Node.objects.aggregate(all=Count("pk"), drained=Count("drained_at")),
        "offenders": history.offenders(MAX_OFFENDERS),
        "ailing": listings.ailing_agents(),
    }
    return TemplateResponse(request, "nodes.html", context)


@page
def node(request: HttpRequest, pk: int) -> TemplateResponse:
    node = get_object_or_404(Node, pk=pk)
    counted = node.incidents.filter(false_alarm=False, confirmed=True)
    presences = list(node.presences.select_related("job").order_by("-pk")[: listings.PAGE_SIZE])
    log = AuditEntry.objects.filter(subject=f"node:{pk}").order_by("-pk")
    context = {
        "node": node,
        "totals": counted.aggregate(
            incidents=Count("pk"),
            jobs=Count("job", distinct=True),
            lost=Sum("lost_gpu_hours", default=0),
        ),
        "presences": presences,
        "incidents": listings.paged(request, listings.incidents().filter(nodes=node)),
        "ailing": listings.ailing_agents().filter(pk=pk),
        "log": log[: listings.SHORT_LIST],
    }
    return TemplateResponse(request, "node.html", context)


@action
def drain(request: HttpRequest, actor: str, pk: int) -> Done:
    services.drain(pk, actor, fields.text(request.POST, "reason"))
    return Done("Drained. New plans leave this node out.")


@action
def undrain(request: HttpRequest, actor: str, pk: int) -> Done:
    services.undrain(pk, actor)
    return Done("Returned. New plans may use this node.")


@action
def ask_without_node(request: HttpRequest, actor: str, pk: int) -> Done:
    presence = Presence.objects.select_related("job", "node").get(pk=pk)
    placed = devices.nodes_by_rank(presence.job)
    ranks = [rank for rank, name in placed.items() if name == presence.node.name]
    if not ranks:
        raise Conflict("The job has no devices on this node now.")
    asked = ask_what_if(presence.job, ranks, actor)
    return Done("The planner has your question.", reverse("question", args=[asked.pk]))
