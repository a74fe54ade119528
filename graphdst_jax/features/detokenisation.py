"""Converts generated token ids to text, in the source's own case and spacing."""

import functools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphdst_jax.features.vocabulary import TokenisedText, Vocabulary
from graphdst_jax.schema import Schema


class SourceText(NamedTuple):
    """Text that the model read, and the input position that follows its last token."""

    tokenised: TokenisedText
    end: int


class Detokeniser:
    """Tokens lose case, accents and spacing, and [UNK] loses everything; the text they came from has it all."""

    def __init__(self, vocabulary: Vocabulary, schema: Schema, labels: Sequence[str]) -> None:
        self._vocabulary = vocabulary
        self._schema = schema
        tokenised = map(vocabulary.tokenise_value, labels)
        self._labels = {tuple(label.ids): label.text for label in tokenised if vocabulary.unk not in label.ids}

    def decode_value(
        self, ids: list[int], copied_from: Sequence[int], source_texts: Iterable[SourceText]
    ) -> str | None:
        """The text of `ids`, from a matching span, else a training label, else the joined tokens.

        `copied_from` is each token's input position. Among equal spans, the last of the first source wins.
        The result is None if it would hold an unknown token.
        """
        label = self._labels.get(tuple(ids))
        if label and self._schema.exact_match:
            return label
        best, best_agreement, texts = label, -1, []
        for tokenised, end in source_texts:
            text, pieces, _ = tokenised
            texts.append(text)
            for start in reversed(range(len(pieces) - len(ids) + 1 if ids[0] in pieces else 0)):
                if pieces[start] == ids[0] and pieces[start : start + len(ids)] == ids:
                    first_position = end - len(pieces) + start
                    agreement = sum(source == first_position + step for step, source in enumerate(copied_from))
                    if agreement > best_agreement:
                        spans = tokenised.get_offsets()[start : start + len(ids)]
                        best = text[spans[0][0] : _skip_combining_marks(text, spans[-1][1])].strip()
                        best_agreement = agreement
        if best or self._vocabulary.unk in ids:
            return best or None
        return _restore_spelling(self._vocabulary.join_pieces(ids), texts)


def _restore_spelling(value: str, texts: Iterable[str]) -> str:
    """SentencePiece reads text in the form NFKC, which changes full-width letters and a Thai vowel."""
    normalise = functools.partial(unicodedata.normalize, "NFKC")
    for text in texts:
        if value not in text and value in normalise(text):
            spans = (text[start : start + size] for start in range(len(text)) for size in range(1, 2 * len(value)))
            return next((span for span in spans if normalise(span) == value), value)
    return value


def _skip_combining_marks(text: str, end: int) -> int:
    """An accent typed as a separate character is stripped before tokenising, so no piece covers it."""
    while end < len(text) and unicodedata.category(text[end]) == "Mn":
        end += 1
    return end
