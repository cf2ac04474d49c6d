"""How the API reads bodies and pages its lists."""

from collections.abc import Iterable, Mapping
from typing import IO, Any

import msgspec
from rest_framework.exceptions import ParseError
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.pagination import PageNumberPagination
from rest_framework.parsers import BaseParser
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request
from rest_framework.serializers import BaseSerializer

MAX_BODY_BYTES = 2**20  # of anything but a push or an upload


class JsonParser(BaseParser):
    """Unlike the stock parser, it refuses deep nesting and text that no database can store."""

    media_type = "application/json"

    def parse(
        self,
        stream: IO[Any],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> Any:
        body = stream.read(MAX_BODY_BYTES + 1)
        if len(body) > MAX_BODY_BYTES:
            raise ParseError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.")
        try:
            return msgspec.json.decode(body, type=dict[str, Any])
        except RecursionError:
            raise ParseError("The body is nested too deeply.") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ParseError(f"The body is not a JSON object: {error}") from None


class AnyAccept(DefaultContentNegotiation):
    """Each route answers in one format, whatever the client says that it accepts."""

    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        renderer = next(iter(renderers))
        return renderer, renderer.media_type


class Pages(PageNumberPagination):
    page_size = 100
    page_size_query_param = "page_size"
    max_page_size = 1_000


def validated(serializer: type[BaseSerializer[Any]], data: Any, **options: Any) -> dict[str, Any]:
    """The checked body or query. What does not fit is answered with a 400."""
    checker = serializer(data=data, **options)
    checker.is_valid(raise_exception=True)
    return dict(checker.validated_data)
