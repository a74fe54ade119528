"""`export-predictions`, which does not need JAX."""

from argparse import Namespace

from graphdst_jax.cli.arguments import load_corpus_and_split
from graphdst_jax.errors import UserError
from graphdst_jax.evaluation.prediction_export import build_convlab_predictions, build_mwzeval_predictions
from graphdst_jax.evaluation.predictions import read_predictions
from graphdst_jax.utils.storage import encode_json, write_file

_BUILDERS = {"mwzeval": build_mwzeval_predictions, "convlab": build_convlab_predictions}


def run_export_predictions(arguments: Namespace) -> None:
    """Write predictions in another tool's layout. An existing file is kept unless it has that content already."""
    corpus, split = load_corpus_and_split(arguments)
    states = read_predictions(arguments.predictions, corpus, split).states
    content = encode_json(_BUILDERS[arguments.to](corpus, split, states))
    if arguments.out.exists() and (arguments.out.is_dir() or arguments.out.read_bytes() != content):
        raise UserError(f"{arguments.out} already exists; give --out a new file")
    write_file(arguments.out, content)
    print(arguments.out)
