"""Records as MessagePack. Decoding builds only the type that the caller names, so no code can cross."""

from functools import cache
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

T = TypeVar("T")


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    kind = "<i8" if value.dtype.kind == "i" else "<f8"
    return kind, value.shape, np.ascontiguousarray(value, kind).tobytes()


def _array(wanted: Any, plain: Any) -> Any:
    kind, shape, content = msgspec.convert(plain, tuple[Literal["<i8", "<f8"], tuple[int, ...], bytes])
    return np.frombuffer(content, kind).reshape(shape).copy()


encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_array)


def decode(content: bytes, kind: type[T]) -> T:
    """Raises ValueError for anything but a valid record of that kind."""
    try:
        return _decoder(kind).decode(content)  # type: ignore[arg-type, no-any-return]
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)[:200]) from None


def alike(ours: Any, theirs: Any) -> bool:
    """Whether two records are the same, but for the rounding that differs between machines."""
    if isinstance(ours, msgspec.Struct):
        return type(ours) is type(theirs) and alike(*map(msgspec.structs.astuple, (ours, theirs)))
    if isinstance(ours, tuple | list):
        return isinstance(theirs, tuple | list) and len(ours) == len(theirs) and all(map(alike, ours, theirs))
    if isinstance(ours, np.ndarray | float) and isinstance(theirs, np.ndarray | float):
        slack = 1e-10 + 1e-6 * np.abs(np.nan_to_num(ours)).max(initial=0)
        return np.shape(ours) == np.shape(theirs) and np.allclose(ours, theirs, 0, slack, equal_nan=True)
    return type(ours) is type(theirs) and bool(ours == theirs)
