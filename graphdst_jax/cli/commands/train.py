"""`train`."""

# Importing JAX takes seconds, which an invalid command should not wait for.
__lazy_modules__ = ["graphdst_jax.training.distributed", "graphdst_jax.training.run"]

from argparse import Namespace

import msgspec

from graphdst_jax.cli.arguments import load_training_corpus, override_data, silence_orbax_logs
from graphdst_jax.cli.output import print_json
from graphdst_jax.config import load_config
from graphdst_jax.errors import UserError
from graphdst_jax.training.distributed import connect_hosts, is_leader
from graphdst_jax.training.run import train


def run_train(arguments: Namespace) -> None:
    """Start or resume a run, and print its result."""
    config = override_data(load_config(arguments.config, arguments.set), arguments.data)
    explicit = arguments.coordinator, arguments.num_processes, arguments.process_id
    if explicit.count(None) not in (0, 3) or (arguments.coordinator and not 0 <= explicit[2] < explicit[1]):
        raise UserError("give --coordinator, --num-processes and --process-id together, the id counting from 0")
    corpus = load_training_corpus(config, arguments.protocol)

    silence_orbax_logs()
    if arguments.distributed or arguments.coordinator:
        connect_hosts(*explicit)
    result = train(config, corpus, arguments.out)
    if is_leader():
        print_json(msgspec.to_builtins(result))
