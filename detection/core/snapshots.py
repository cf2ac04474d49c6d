"""The detector's state as bytes: MessagePack, with arrays as raw numbers. Nothing is pickled."""

from typing import Any, TypeVar

import msgspec
import numpy as np

VERSION = b"resihp-detector-1\n"
_DTYPES = {"f": "<f8", "i": "<i8", "b": "?"}

State = TypeVar("State")


def dump(state: object) -> bytes:
    return VERSION + msgspec.msgpack.encode(state, enc_hook=_encode)


def load(snapshot: bytes, kind: type[State]) -> State:
    if snapshot[: len(VERSION)] != VERSION:
        raise ValueError("the detector's snapshot is from another version")
    return msgspec.msgpack.decode(memoryview(snapshot)[len(VERSION) :], type=kind, dec_hook=_decode)


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    code = value.dtype.kind
    return code, value.shape, value.astype(_DTYPES[code], copy=False).tobytes()


def _decode(_: type, packed: Any) -> Any:
    code, shape, content = packed
    return np.frombuffer(content, _DTYPES[code]).reshape(shape).copy()
