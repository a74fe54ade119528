"""`import-somdst`."""

from argparse import Namespace

from graphdst_jax.utils.storage import require_empty_directory
from graphdst_jax.weights import somdst
from graphdst_jax.weights.model_files import save_model
from graphdst_jax.weights.torch_file import read_state_dict


def run_import_somdst(arguments: Namespace) -> None:
    """Convert a SOM-DST checkpoint to a model directory."""
    require_empty_directory(arguments.out)
    files = arguments.vocab, arguments.bert_config, arguments.ontology
    save_model(somdst.import_somdst(read_state_dict(arguments.checkpoint), *files, arguments.op_code), arguments.out)
    print(arguments.out)
