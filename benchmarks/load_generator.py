"""An HTTP client that replays dialogues. It shares the server's cores, so it parses as little as it can."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from graphdst_jax.data import Dialogue

_SEND_INTERVAL_SECONDS = 0.005
_MAX_CONNECTIONS = 900  # below the usual limit of 1,024 file descriptors


class Response(NamedTuple):
    status: int
    body: bytes
    seconds: float


class _Reply(msgspec.Struct):
    conversation: msgspec.Raw


class Connection:
    """A keep-alive connection to a server on loopback. It opens at its first request."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send_request(self, body: bytes, method_and_path: bytes = b"POST /v1/track") -> Response:
        start = time.perf_counter()
        reader, writer = self._streams = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(
            b"%b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (method_and_path, len(body), body)
        )
        head = await reader.readuntil(b"\r\n\r\n")
        content = await reader.readexactly(int(head.partition(b"content-length:")[2].partition(b"\r")[0]))
        return Response(int(head.split(maxsplit=2)[1]), content, time.perf_counter() - start)

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()


def encode_request(system: str, user: str, conversation: object) -> bytes:
    return msgspec.json.encode({"system": system, "user": user, "conversation": conversation})


async def replay_dialogues(port: int, dialogues: Sequence[Dialogue], client_count: int) -> list[tuple[bytes, Response]]:
    """Each client sends a turn when it has the reply to the one before. Returns every request and its response."""
    remaining, exchanges = iter(dialogues), []

    async def run_client() -> None:
        connection = Connection(port)
        for dialogue in remaining:
            conversation = None
            for turn in dialogue.turns:
                response = await connection.send_request(body := encode_request(turn.system, turn.user, conversation))
                if response.status != 200:
                    raise RuntimeError(f"status {response.status}: {response.body.decode()}")
                conversation = msgspec.json.decode(response.body, type=_Reply).conversation
                exchanges.append((body, response))
        connection.close()

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return exchanges


async def send_at_rate(port: int, bodies: Iterator[bytes], rate: float, seconds: float) -> list[Response]:
    """Send `rate` requests a second, whether or not earlier ones have been answered, on up to 900 connections."""
    idle_connections: list[Connection] = []
    responses: list[Response] = []

    async def send_body(body: bytes) -> None:
        connection = idle_connections.pop() if idle_connections else Connection(port)
        responses.append((await connection.send_request(body))._replace(body=b""))
        idle_connections.append(connection)

    start, sent_count = time.perf_counter(), 0
    async with asyncio.TaskGroup() as tasks:
        while (elapsed := time.perf_counter() - start) < seconds:
            while sent_count < min(rate * elapsed, len(responses) + _MAX_CONNECTIONS):
                tasks.create_task(send_body(next(bodies)))
                sent_count += 1
            await asyncio.sleep(_SEND_INTERVAL_SECONDS)
    for connection in idle_connections:
        connection.close()
    return responses
