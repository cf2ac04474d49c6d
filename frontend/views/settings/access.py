"""Users, tokens and the audit log."""

from django.contrib.auth.models import User
from django.db.models import F
from django.http import HttpRequest
from django.template.response import TemplateResponse

from cluster import access
from cluster.access.users import USER_ROLES
from cluster.models import AuditEntry, Role, Token
from frontend import fields, listings
from frontend.guards import Done, action, operator_page, page


@operator_page
def users(request: HttpRequest) -> TemplateResponse:
    rows = User.objects.select_related("account").order_by("username")
    context = {"users": listings.paged(request, rows), "roles": USER_ROLES}
    return TemplateResponse(request, "settings/users.html", context)


@action
def add_user(request: HttpRequest, actor: str) -> Done:
    username, role = fields.text(request.POST, "username"), fields.text(request.POST, "role")
    access.create_user(username, role, actor, request.POST.get("password"))
    return Done(f"Added {username}.")


@action
def set_role(request: HttpRequest, actor: str, pk: int) -> Done:
    user = access.set_role(_username(pk), fields.text(request.POST, "role"), actor)
    return Done(f"Changed the role of {user.username}.")


@action
def set_password(request: HttpRequest, actor: str, pk: int) -> Done:
    user = access.set_password(_username(pk), request.POST.get("password", ""), actor)
    return Done(f"Set the password of {user.username}, who must now sign in again.")


@action
def remove_user(request: HttpRequest, actor: str, pk: int) -> Done:
    access.remove_user(_username(pk), actor)
    return Done("User removed.")


def _username(pk: int) -> str:
    return User.objects.get(pk=pk).username


@operator_page
def tokens(request: HttpRequest) -> TemplateResponse:
    rows = Token.objects.order_by(F("revoked_at").desc(nulls_first=True), "-pk")
    context = {"tokens": listings.paged(request, rows), "roles": Role.values}
    return TemplateResponse(request, "settings/tokens.html", context)


@action
def add_token(request: HttpRequest, actor: str) -> Done:
    name, role, job = (fields.text(request.POST, key) for key in ("name", "role", "job"))
    secret = access.create_token(name, role, actor, job)
    return Done("Copy the token now. It cannot be shown again.", secret=secret)


@action
def revoke_token(request: HttpRequest, actor: str, pk: int) -> Done:
    access.revoke_token(pk, actor)
    return Done("Token revoked.")


@page
def audit(request: HttpRequest) -> TemplateResponse:
    rows, job = listings.of_chosen_job(request, AuditEntry.objects.select_related("job"))
    context = {"entries": listings.paged(request, rows.order_by("-pk")), "job": job}
    return TemplateResponse(request, "settings/audit.html", context)
