"""Holding out a dev split, and keeping it apart from the training split."""

import logging
import random
from collections.abc import Sequence

from graphdst_jax.data.corpus import Corpus, Dialogue, canonicalise_id
from graphdst_jax.errors import UserError
from graphdst_jax.schema import canonicalise_value
from graphdst_jax.utils.storage import compute_digest

log = logging.getLogger(__name__)

# Without spaces. Shorter dialogues, such as "a cheap hotel, please", are equal by coincidence.
LONG_DIALOGUE_CHARACTERS = 200
# Of dev. The official MultiWOZ splits have 0.2%: training dialogues that recur under another id.
MAX_RENAMED_COPY_SHARE = 0.01


def _join_text(dialogue: Dialogue) -> str:
    return canonicalise_value("\0".join(text for turn in dialogue.turns for text in (turn.system, turn.user)))


def _compute_copy_key(dialogue: Dialogue) -> tuple[str, str]:
    """Equal for copies: dialogues with the same long text, or with the same id and text."""
    text = _join_text(dialogue)
    return text, "" if len(text) >= LONG_DIALOGUE_CHARACTERS else canonicalise_id(dialogue.id)


def _count_held_dialogues(dialogue_count: int, fraction: float) -> int:
    if dialogue_count < 2:
        raise UserError("training needs a dev split, or at least two different dialogues so that one can be held out")
    return min(max(1, round(fraction * dialogue_count)), dialogue_count - 1)


def hold_out_dialogues(dialogues: Sequence[Dialogue], fraction: float) -> tuple[list[Dialogue], list[Dialogue]]:
    """Split into kept and held-out dialogues by a hash of their content. Copies stay on one side."""
    digests = [compute_digest(_compute_copy_key(dialogue)) for dialogue in dialogues]
    ranked = sorted(set(digests))
    held = set(ranked[: _count_held_dialogues(len(ranked), fraction)])
    pairs = list(zip(dialogues, digests, strict=True))
    return [d for d, digest in pairs if digest not in held], [d for d, digest in pairs if digest in held]


def hold_out_by_seed(
    dialogues: Sequence[Dialogue], fraction: float, seed: int
) -> tuple[list[Dialogue], list[Dialogue]]:
    """The hold-out of runs of format 1: a random `fraction` of the dialogues."""
    held = set(random.Random(seed).sample(range(len(dialogues)), _count_held_dialogues(len(dialogues), fraction)))
    return [dialogue for i, dialogue in enumerate(dialogues) if i not in held], [dialogues[i] for i in sorted(held)]


def find_training_duplicates(corpus: Corpus, split: str) -> tuple[list[tuple[str, str]], int]:
    """The (id in `split`, id in train) of each copy, and the number of short dialogues that only coincide."""
    training_ids = {_compute_copy_key(dialogue): dialogue.id for dialogue in corpus.splits.get("train", [])}
    training_texts = {text for text, _ in training_ids}
    keys = [(dialogue.id, _compute_copy_key(dialogue)) for dialogue in corpus.splits.get(split, [])]
    copies = [(dialogue_id, training_ids[key]) for dialogue_id, key in keys if key in training_ids]
    return copies, sum(text in training_texts for _, (text, _) in keys) - len(copies)


def require_no_leak(corpus: Corpus) -> None:
    """Raise UserError if dev dialogues copy training dialogues. Short ones and rare renamed ones are only logged."""
    copies, coincidence_count = find_training_duplicates(corpus, "dev")
    if copies:
        same_ids = [pair for pair in copies if canonicalise_id(pair[0]) == canonicalise_id(pair[1])]
        dev_id, training_id = (same_ids or copies)[0]
        dev_count = len(corpus.split("dev"))
        message = (
            f"{len(copies):,} of {dev_count:,} dev dialogues are copies of training dialogues "
            f"(dev {dev_id} is train {training_id})"
        )
        if same_ids or len(copies) >= MAX_RENAMED_COPY_SHARE * dev_count:
            raise UserError(f"{message}; remove them from one split, or remove the dev split so that one is held out")
        log.warning("%s", message)
    if coincidence_count:
        log.info("%d short dev dialogues have the same text as a training dialogue", coincidence_count)
