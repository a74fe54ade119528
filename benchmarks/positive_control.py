"""A generated task that only the graph's edges can solve, which shows that a sweep can detect their effect.

The user books three guests and a pet, then cancels "the pet's owner". Only a lookup table knows who that is, and no
pet's name occurs in two dialogues.
"""

import argparse
import hashlib
import itertools
import random
from pathlib import Path

from graphdst_jax.cli.output import format_percentages, print_table
from graphdst_jax.config import load_config
from graphdst_jax.data import Corpus, Dialogue, Turn
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.state import Edge, State, to_labels
from graphdst_jax.training.sweep import VariantResult, sweep
from graphdst_jax.variants import Variant

PET, GUESTS = Slot("pet", "name"), tuple(Slot("guest", name) for name in ("first", "second", "third"))
_WORDS = [start + end for start in ("ba", "do", "fi", "lu", "mo") for end in ("ko", "ra", "ti", "ne")]
_OWNERS = ("ada", "ben", "cal", "dee", "eli", "fay", "gus", "hal")
_SPLIT_SIZES = {"train": 3000, "dev": 200, "test": 400}


def look_up_owner(pet: str) -> str:
    """The table. It is a hash, so one pet's owner says nothing of another's."""
    return _OWNERS[hashlib.sha256(pet.encode()).digest()[0] % len(_OWNERS)]


class OwnerEdges:
    """An edge from the pet to the guest who owns it."""

    edge_types = ("owner",)

    def __call__(self, schema: Schema, state: State) -> list[Edge]:
        return [
            Edge(PET, "owner", slot) for slot in GUESTS if PET in state and state.get(slot) == look_up_owner(state[PET])
        ]


def generate_corpus() -> Corpus:
    """Two turns a dialogue. Without the table, the second is right at most one time in three."""
    rng = random.Random(0)
    pets = iter(
        rng.sample([" ".join(words) for words in itertools.product(_WORDS, repeat=3)], sum(_SPLIT_SIZES.values()))
    )

    def generate_dialogue(pet: str) -> Dialogue:
        owner = look_up_owner(pet)
        names = rng.sample([owner, *rng.sample([name for name in _OWNERS if name != owner], 2)], 3)
        state = {PET: pet, **dict(zip(GUESTS, names, strict=True))}
        booking = Turn("", "first {} , second {} , third {} , with {}".format(*names, pet), to_labels(state))
        remaining = {slot: value for slot, value in state.items() if value != owner}
        return Dialogue(pet, [booking, Turn("done", "cancel the owner of the pet", to_labels(remaining))])

    splits = {split: [generate_dialogue(next(pets)) for _ in range(size)] for split, size in _SPLIT_SIZES.items()}
    return Corpus(Schema((PET, *GUESTS)), splits)


def compare_variants(output_directory: Path, seeds: int) -> list[VariantResult]:
    """The test results without a graph, with the paper's, and with the table's edges."""
    settings = {"no-graph": "enabled=false", "paper": "enabled=true", "owner-edges": f"builder={__name__}:OwnerEdges"}
    variants = [
        Variant(name, load_config("demo", ["train.min_steps=800", f"model.graph.{setting}"]), seeds)
        for name, setting in settings.items()
    ]
    return [row for row in sweep(variants, generate_corpus(), output_directory, test=True) if row.split == "test"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.positive_control", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the sweep's directory")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    print_table(
        [row.variant, format_percentages(row.accuracy), format_percentages(*row.difference_interval or (), sign="+")]
        for row in compare_variants(arguments.out, arguments.seeds)
    )


if __name__ == "__main__":
    main()
