"""The turns and the randomly initialised models that every system is given."""

import argparse
import dataclasses
import os
import random
from collections.abc import Sequence

from graphdst_jax.arrays import ForcedOutputs
from graphdst_jax.config import Config, EncoderConfig, load_config
from graphdst_jax.data import Corpus, Dialogue, Turn, load_corpus, multiwoz_protocol
from graphdst_jax.features.examples import collect_target_values, compute_max_value_length
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.history import format_turn
from graphdst_jax.inference.predictor import Predictor, TurnRequest
from graphdst_jax.spec import ModelSpec
from graphdst_jax.training.initialisation import initialise_params
from graphdst_jax.utils.trees import unflatten_params
from graphdst_jax.weights.bundle import Model

BERT_BASE = EncoderConfig(768, 12, 12, 3072, 30522)
# BERT's vocabulary would need a download. With this many words and these endings, MultiWOZ is as long as in BERT's.
_KNOWN_PIECES = 2000
_MAX_VALUE_PIECES = 16  # in MultiWOZ, with BERT's vocabulary
_ENDINGS = ("##rang", "##by", "##at", "##tc", "##are")
_UNKNOWN_TO_BERT = ("pricerange", "arriveby", "leaveat", "dontcare")


@dataclasses.dataclass(frozen=True)
class Workload:
    data: str | None
    batch_size: int | None = None  # None is each config's own
    train_steps: int = 100
    dialogues: int = 1000
    latency_turns: int = 100
    rounds: int = 3
    encoder: EncoderConfig = BERT_BASE
    overrides: tuple[str, ...] = ()  # of every config

    def load_corpus(self) -> Corpus:
        return load_corpus(self.data) if self.data else generate_corpus()

    def load_config(self, name: str) -> Config:
        """Without the two parts of a recipe that the PyTorch reference would add only to be timed."""
        same_work = "train.masking=0", "optimiser.layer_decay=1"
        return load_config(
            name, [*same_work, *self.overrides, *([f"train.batch_size={self.batch_size}"] if self.batch_size else [])]
        )

    def build_model(self, config: Config, corpus: Corpus, encoder: EncoderConfig | None = None) -> Model:
        dialogues, schema = corpus.split("train"), corpus.get_training_schema()
        texts = [format_turn(turn.system, turn.user) for dialogue in dialogues[:1000] for turn in dialogue.turns]
        ids = Vocabulary.from_texts(texts, _KNOWN_PIECES).tokenizer.get_vocab()
        pieces = [piece for piece in sorted(ids, key=ids.__getitem__) if piece not in _UNKNOWN_TO_BERT]
        names = [word for slot in schema.slots for word in " ".join(slot).split() if word not in _UNKNOWN_TO_BERT]
        starts = ("price", "arrive", "leave", "don", "##e", "-")
        vocabulary = Vocabulary.from_pieces(list(dict.fromkeys([*pieces, *names, *starts, *_ENDINGS])))
        labels = collect_target_values(dialogues)
        # This small vocabulary would split the rarest values into more pieces than BERT's does.
        long_labels = [label.text for label in vocabulary.tokenise_texts(labels) if len(label.ids) > _MAX_VALUE_PIECES]
        words = [word for label in long_labels for word in label.split()]
        vocabulary = Vocabulary.from_pieces(list(dict.fromkeys([*pieces, *names, *starts, *_ENDINGS, *words])))
        limit = compute_max_value_length(labels, vocabulary)
        spec = ModelSpec(
            schema, encoder or self.encoder, config.model, vocabulary.eos, limit, turn_domains=schema.domains
        )
        return Model(spec, unflatten_params(initialise_params(spec, 0, vocabulary, {})), vocabulary, tuple(labels))


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--data`, which defaults to the tests' copy of MultiWOZ, if there is one."""
    directory = os.environ.get("GRAPHDST_TEST_DATA")
    default = directory and f"{directory}/multiwoz21-rebuilt.zip"
    parser.add_argument("--data", default=default, help="default: generated turns of MultiWOZ's lengths")


class ForcedPredictor(Predictor):
    """Decodes each gold update for the length of its gold value, so that random weights do a trained model's work."""

    def build_forced_outputs(self, requests: Sequence[TurnRequest]) -> ForcedOutputs:
        forced = super().build_forced_outputs(requests)
        for row, request in enumerate(requests):
            for slot, change in (request.forced_changes or {}).items():
                length = min(
                    len(self.featuriser.tokenise_value(change.value or "").ids) + 1, self.spec.max_value_length
                )
                forced.value_lengths[row, self.spec.schema.slot_index[slot]] = length
        return forced


def generate_corpus() -> Corpus:
    """Generated dialogues with MultiWOZ's slots, and about its lengths and its rate of updates."""
    rng, schema = random.Random(0), multiwoz_protocol.SCHEMA

    def generate_words(low: int, high: int) -> str:
        return " ".join(f"w{rng.randrange(1000)}" for _ in range(rng.randint(low, high)))

    def generate_dialogue(name: int) -> Dialogue:
        domains, turns = rng.sample(schema.domains, 2), []
        state = {}
        for number in range(rng.randint(3, 11)):
            domain = domains[number >= 4]
            slots = [slot for slot in schema.slots if slot.domain == domain]
            for slot in rng.sample(slots, rng.choices(range(4), [35, 31, 19, 15])[0]):
                state[slot] = (generate_words(1, rng.choice([1, 2, 3, 5])),)
            turns.append(Turn(generate_words(6, 33) if number else "", generate_words(5, 24), dict(state), domain))
        return Dialogue(str(name), turns)

    splits = {
        "train": [generate_dialogue(name) for name in range(2000)],
        "test": [generate_dialogue(name) for name in range(1000)],
    }
    return Corpus(schema, splits)
