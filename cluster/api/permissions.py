"""An operator can also view. An agent can only send records, and nobody else can."""

from typing import TYPE_CHECKING

from rest_framework.permissions import SAFE_METHODS, BasePermission

from cluster.access.roles import role_of, token_of
from cluster.models import Role

if TYPE_CHECKING:  # importing views loads the default permission, which is here
    from rest_framework.request import Request
    from rest_framework.views import APIView


class NeedsRole(BasePermission):
    to_read: Role
    to_write: Role

    def needed(self, method: str | None) -> Role:
        return self.to_read if method in SAFE_METHODS else self.to_write

    def has_permission(self, request: "Request", view: "APIView") -> bool:
        token = token_of(request)
        role = token.role if token else role_of(request.user)
        needed = self.needed(request.method)
        self.message = f"This needs the {needed} role."
        return role == needed or (role, needed) == (Role.OPERATOR, Role.VIEWER)


class IsViewer(NeedsRole):
    to_read = to_write = Role.VIEWER


class IsOperator(NeedsRole):
    to_read = to_write = Role.OPERATOR


class IsAgent(NeedsRole):
    to_read = to_write = Role.AGENT


class ViewerReadsOperatorWrites(NeedsRole):
    to_read, to_write = Role.VIEWER, Role.OPERATOR
