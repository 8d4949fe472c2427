"""Records as MessagePack. Decoding builds only the type that the caller names, so no code can cross."""

from functools import cache
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

T = TypeVar("T")

# The records that a scope is made of, by tag, and how many fields each has in format 1.
_FIELDS_IN_FORMAT_1 = {
    "Scope": 9,
    "Sample": 13,
    "Fold": 6,
    "Bystander": 3,
    "Guarantee": 7,
    "Domain": 3,
    "Column": 1,
    "Constant": 1,
    "Call": 3,
}
_fields = cache(msgspec.structs.fields)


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


def canonical(record: msgspec.Struct) -> bytes:
    """A record as JSON, for a hash that no rename and no new optional field changes.

    Tags and fields go by their names on the wire. A field that format 1 lacks is left out at its default.
    """

    def plain(part: Any) -> Any:
        if isinstance(part, tuple):
            return [*map(plain, part)]
        if not isinstance(part, msgspec.Struct):
            return part
        tag = tag_of(type(part))
        values = zip(_fields(type(part)), msgspec.structs.astuple(part), strict=True)
        return {"type": tag} | {
            field.encode_name: plain(value)
            for place, (field, value) in enumerate(values)
            if place < _FIELDS_IN_FORMAT_1.get(tag, 0) or value != field.default
        }

    return msgspec.json.encode(plain(record))


def tag_of(kind: type[msgspec.Struct]) -> str:
    """A record's name on the wire. One that is renamed keeps its old name there, as its `tag`."""
    return str(kind.__struct_config__.tag or kind.__name__)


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
