"""`parity`, which needs the [torch] extra."""

import logging
from argparse import Namespace

from graphdst_jax.cli.arguments import load_corpus_and_split
from graphdst_jax.cli.output import print_json, print_table
from graphdst_jax.reference.parity import check_parity
from graphdst_jax.runtime.compilation import use_compilation_cache
from graphdst_jax.weights.folder import load_model

log = logging.getLogger(__name__)


def run_parity(arguments: Namespace) -> int:
    """Print the differences from the PyTorch reference. Returns 1 if any exceeds its tolerance."""
    use_compilation_cache()
    model = load_model(arguments.model, builder=arguments.builder)
    report = check_parity(model, *load_corpus_and_split(arguments), arguments.dialogues)
    if arguments.json:
        print_json(report)
    else:
        rows = [
            [stage["stage"], *(f"{stage[key]:.1e}" for key in ("absolute", "relative", "bfloat16_relative"))]
            for stage in report["stages"]
        ]
        print_table([["largest difference", "absolute", "relative", "bf16 vs float32, relative"], *rows])
        bfloat16 = report["bfloat16"]
        print(f"\nequal states: {report['equal_states']:.2%} of {report['turns']:,} turns")
        print(
            f"bf16 against float32: {bfloat16['equal_states']:.2%} equal states; joint goal accuracy "
            f"{bfloat16['joint_goal_accuracy']:.2%} against {report['joint_goal_accuracy']:.2%}"
        )
    if report["first_failure"]:
        log.error("parity fails first at: %s", report["first_failure"])
    return 1 if report["first_failure"] else 0
