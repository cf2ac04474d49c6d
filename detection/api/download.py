"""A job's history as a CSV download."""

from collections.abc import AsyncIterator, Iterator

from asgiref.sync import sync_to_async
from django.http import HttpRequest, StreamingHttpResponse

from cluster.models import Job
from detection.history import Bound, export_csv


def csv_download(request: HttpRequest, job: Job, start: Bound, end: Bound) -> StreamingHttpResponse:
    pieces = export_csv(job, start, end)
    # Under ASGI, Django would read a plain iterator into memory before it sent any of it.
    streamed = _one_by_one(pieces) if hasattr(request, "scope") else pieces
    disposition = f'attachment; filename="job-{job.pk}-history.csv"'
    return StreamingHttpResponse(
        streamed,
        content_type="text/csv; charset=utf-8",
        headers={"Content-Disposition": disposition},
    )


async def _one_by_one(pieces: Iterator[str]) -> AsyncIterator[str]:
    while (piece := await sync_to_async(lambda: next(pieces, None))()) is not None:
        yield piece
