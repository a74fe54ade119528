import contextlib
import socket
import threading

import pytest
import uvicorn

from graphdst_jax.serving.app import create_app
from tests.serving.models import build_tracker


@pytest.fixture
def is_warm():
    event = threading.Event()
    event.set()
    return event


@pytest.fixture
def start_app(is_warm):
    """Serves a tracker on loopback, on a thread of this process, and returns the URL."""
    with contextlib.ExitStack() as stack:

        def start_server(tracker=None, **options):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            app = create_app(tracker or build_tracker(), is_warm, **options)
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5))
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

        yield start_server
