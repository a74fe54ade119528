"""The server process: its socket, the warm-up and the shutdown."""

import gc
import logging
import signal
import socket
import threading
from concurrent.futures import Future

import uvicorn

from graphdst_jax.errors import prefix_errors
from graphdst_jax.inference.tracker import Tracker
from graphdst_jax.serving.app import create_app

SHUTDOWN_TIMEOUT_SECONDS = 60
# Longer than a load balancer's usual idle timeout of 60 s, so that the balancer closes a connection first.
_KEEP_ALIVE_TIMEOUT_SECONDS = 75

log = logging.getLogger(__name__)


def run_server(tracker: Tracker, host: str, port: int) -> None:
    """Serve `tracker` until SIGTERM or SIGINT, then finish the accepted requests. Call it on the main thread.

    Raises:
        UserError: `host` and `port` cannot be bound.
    """
    listener, is_warm = _bind_socket(host, port), threading.Event()
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    config = uvicorn.Config(
        create_app(tracker, is_warm),
        loop="asyncio",  # uvloop accepts one connection an iteration, so under load new clients would wait for seconds
        log_level="error",
        access_log=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    server, failure = uvicorn.Server(config), Future[None]()

    def warm_up_tracker() -> None:
        try:
            tracker.warm_up()
            tracker.step(user="")
        except Exception as error:
            failure.set_exception(error)
            server.should_exit = True
        else:
            gc.freeze()  # a full collection of what tracing allocated would stall every request
            is_warm.set()
            log.info("ready at %s", url)

    def handle_signal(number: int, _frame: object) -> None:
        """uvicorn calls this after its shutdown. Only the default action interrupts a compilation."""
        if not is_warm.is_set():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle_signal)
    log.info("listening at %s; warming up", url)
    threading.Thread(target=warm_up_tracker, name="warm-up", daemon=True).start()
    server.run([listener])
    if failure.done():
        failure.result()


def _bind_socket(host: str, port: int) -> socket.socket:
    with prefix_errors(f"cannot listen on --host {host!r} --port {port}", OSError, OverflowError, TypeError):
        if not host:
            raise OSError("the host is empty; 0.0.0.0 means every interface")
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Connections inherit it. A response is two writes, and the second would wait 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
