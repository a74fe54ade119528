"""The server's Prometheus metrics."""

import time

from litestar.types import ASGIApp, Message, Receive, Scope, Send
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from graphdst_jax.serving.batcher import MAX_BATCH_TURNS


class Metrics:
    """The metrics of one application, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("graphdst_requests", "Requests to /v1/track", ["status"], registry=registry)
        self.latency = Histogram("graphdst_request_seconds", "Time to answer /v1/track with 200", registry=registry)
        self.pending_turns = Gauge("graphdst_pending_turns", "Turns that are queued or running", registry=registry)
        buckets = [2**power for power in range(MAX_BATCH_TURNS.bit_length())]
        self.batch_turns = Histogram("graphdst_batch_turns", "Turns in a batch", buckets=buckets, registry=registry)

    def instrument_app(self, app: ASGIApp, path: str) -> ASGIApp:
        """Wrap `app`, to count and time its responses for `path`."""

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            start = time.perf_counter()

            async def record_and_send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self.requests.labels(message["status"]).inc()
                    if message["status"] == 200:
                        self.latency.observe(time.perf_counter() - start)
                await send(message)

            await app(scope, receive, record_and_send if scope.get("path") == path else send)

        return handle_request
