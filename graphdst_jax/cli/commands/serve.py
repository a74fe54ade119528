"""`serve`."""

from argparse import Namespace

from graphdst_jax.cli.models import load_tracker
from graphdst_jax.serving.server import run_server


def run_serve(arguments: Namespace) -> None:
    """Serve a model over HTTP until SIGTERM or SIGINT."""
    run_server(load_tracker(arguments), arguments.host, arguments.port)
