"""The OpenAPI description, as JSON and as a page that needs no script."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from django.contrib.auth.decorators import user_passes_test
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from cluster.access import role_of
from cluster.api.permissions import IsViewer

Json = dict[str, Any]


class Field(NamedTuple):
    name: str
    kind: str
    reference: str  # the name of the shape that it has, or holds a list of
    required: bool
    description: str


@cache
def describe_api() -> Json:
    schema: Json = SchemaGenerator().get_schema(public=True)  # type: ignore[no-untyped-call]
    return schema


@extend_schema(exclude=True)
class SchemaView(APIView):
    permission_classes = [IsViewer]

    def get(self, request: Request) -> Response:
        return Response(describe_api())


@require_safe
@user_passes_test(lambda user: role_of(user) is not None)
def reference_page(request: HttpRequest) -> HttpResponse:
    schema = describe_api()
    routes = [
        _route(path, method, operation)
        for path, operations in schema["paths"].items()
        for method, operation in operations.items()
    ]
    shapes = {name: list(_fields(shape)) for name, shape in schema["components"]["schemas"].items()}
    return render(request, "cluster/reference.html", {"routes": routes, "shapes": shapes})


def _route(path: str, method: str, operation: Json) -> Json:
    fields = [
        _field(f"{p['name']} (in {p['in']})", p["schema"] | p, p.get("required", False))
        for p in operation.get("parameters", ())
    ]
    fields += _bodies("body", operation.get("requestBody", {}))
    for status, response in operation["responses"].items():
        if status.startswith("2"):
            fields += _bodies(f"answer {status}", response)
    return {
        "id": operation["operationId"],
        "group": operation["tags"][0],
        "method": method.upper(),
        "path": path,
        "role": operation.get("x-role", ""),
        "description": operation.get("description", ""),
        "fields": fields,
    }


def _bodies(name: str, message: Json) -> Iterator[Field]:
    for media_type, content in message.get("content", {}).items():
        yield _field(name, content["schema"] | {"description": media_type}, False)


def _fields(shape: Json) -> Iterator[Field]:
    for name, field in shape.get("properties", {}).items():
        yield _field(name, field, name in shape.get("required", ()))


def _field(name: str, shape: Json, required: bool) -> Field:
    inner = shape.get("items", shape)
    inner = inner.get("allOf", [inner])[0]
    reference = inner.get("$ref", "").rpartition("/")[2]
    choices = " | ".join(map(str, inner.get("enum", ())))
    kind = "" if reference else choices or inner.get("format") or inner.get("type", "any")
    kind = ("null or " if shape.get("nullable") else "") + "list of " * ("items" in shape) + kind
    return Field(name, kind, reference, required, shape.get("description", ""))
