"""Limits on input, and the field types that enforce them."""

from typing import Annotated

from msgspec import Meta

MAX_NAME_CHARS = 512
MAX_DETAIL_CHARS = 4_000
MAX_RANKS = 262_144
MAX_MICRO_BATCHES = 8_192  # of one rank in one step
MAX_DOCUMENTS = 65_536  # in one micro-batch
MAX_LAYERS = 4_096
MAX_LINKS = 256
MAX_SECONDS = 1e7
MAX_LINE_BYTES = 4 * 2**20
MAX_FRAME_BYTES = 16 * 2**20

Name = Annotated[
    str, Meta(min_length=1, max_length=MAX_NAME_CHARS, pattern=r"\A[^\x00-\x1f\x7f-\x9f]*\Z")
]
Detail = Annotated[str, Meta(max_length=MAX_DETAIL_CHARS, pattern=r"\A[^\x00]*\Z")]
Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
Degree = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Serial = Annotated[int, Meta(ge=0, lt=2**31)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Layer = Annotated[int, Meta(ge=0, le=MAX_LAYERS)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
PositiveSeconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Quantity = Annotated[float, Meta(ge=0, le=1e30)]
