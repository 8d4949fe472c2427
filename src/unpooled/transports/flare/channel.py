"""What a carrier and its link, which is a child process, say to each other."""

import socket
import time

import msgspec


class Order(msgspec.Struct, tag=True):
    request: bytes
    sites: list[str]
    timeout: float


class Reply(msgspec.Struct, tag=True):
    site: str
    data: bytes


class Obstacle(msgspec.Struct, tag=True):
    """What holds the trip up, if it isn't just the sites' own work. Waiting won't mend a final one."""

    text: str | None
    final: bool = False


Note = Order | Reply | Obstacle
_DECODER = msgspec.msgpack.Decoder(Note)
_PREFIX = 8


def send(channel: socket.socket, note: Note, deadline: float | None = None) -> None:
    body = msgspec.msgpack.encode(note)
    _limit(channel, deadline)
    channel.sendall(len(body).to_bytes(_PREFIX) + body)


def receive(channel: socket.socket, deadline: float | None = None) -> Note:
    size = int.from_bytes(_read(channel, _PREFIX, deadline))
    note: Note = _DECODER.decode(_read(channel, size, deadline))
    return note


def _read(channel: socket.socket, size: int, deadline: float | None) -> bytearray:
    buffer = bytearray(size)
    rest = memoryview(buffer)
    while rest:
        _limit(channel, deadline)
        if not (count := channel.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return buffer


def _limit(channel: socket.socket, deadline: float | None) -> None:
    if deadline is not None:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        channel.settimeout(left)
