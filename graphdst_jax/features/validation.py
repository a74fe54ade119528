"""Refuses dialogues that a model would read only in part."""

import math
from collections.abc import Sequence

from graphdst_jax.data.corpus import Dialogue
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.history import format_turn

MAX_UNKNOWN_SHARE = 0.25  # of the letters in the users' text
_SAMPLED_TURNS = 500


def validate_dialogues(dialogues: Sequence[Dialogue], featuriser: Featuriser) -> None:
    """Raise UserError if the vocabulary cannot read `dialogues`, or if a turn is longer than the input."""
    utterances = [turn.user for dialogue in dialogues for turn in dialogue.turns]
    sample = utterances[:: math.ceil(len(utterances) / _SAMPLED_TURNS) or 1]
    if (share := compute_unknown_share(sample, featuriser.vocabulary)) > MAX_UNKNOWN_SHARE:
        raise UserError(
            f"the tokenizer reads {share:.0%} of the letters in the users' text as [UNK]; the limit is "
            f"{MAX_UNKNOWN_SHARE:.0%}. Train with --config multilingual and without init_from: its encoder, "
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2, reads most scripts"
        )
    limit = featuriser.layout.max_turn_length
    for dialogue in dialogues:
        for number, turn in enumerate(dialogue.turns, start=1):
            text = format_turn(turn.system, turn.user)
            if len(text) > limit or not text.isascii():  # an ASCII character takes at most one token
                with prefix_errors(f"dialogue {dialogue.id}, turn {number}"):
                    featuriser.layout.validate_turn_length(len(featuriser.vocabulary.get_ids(text)))


def compute_unknown_share(texts: Sequence[str], vocabulary: Vocabulary) -> float:
    """The share of the letters of `texts` that lie in unknown tokens. One such token can cover a whole sentence."""
    unknown_spans = [
        tokenised.text[start:end]
        for tokenised in vocabulary.tokenise_texts(texts)
        if vocabulary.unk in tokenised.ids
        for index, (start, end) in zip(tokenised.ids, tokenised.get_offsets(), strict=True)
        if index == vocabulary.unk
    ]
    unknown_count, letter_count = (sum(map(str.isalpha, "".join(parts))) for parts in (unknown_spans, texts))
    return unknown_count / max(letter_count, 1)
