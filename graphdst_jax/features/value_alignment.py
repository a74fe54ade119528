"""Finds the tokens that spell a value where it stands in the input, so that the decoder can copy them."""

import re
from collections.abc import Iterable

from graphdst_jax.features.vocabulary import TokenisedText, Vocabulary


def align_value(
    value: str, sources: Iterable[TokenisedText], vocabulary: Vocabulary, ignore_case: bool
) -> list[int] | None:
    """The ids of the first occurrence of `value` that starts and ends with a token. None if there is none."""
    pattern = re.compile(r"\s+".join(map(re.escape, value.split())), re.IGNORECASE if ignore_case else 0)
    for source in sources:
        for match in pattern.finditer(source.text):
            offsets = source.get_offsets()
            covering = [
                index for index, (start, end) in enumerate(offsets) if start < match.end() and end > match.start()
            ]
            if covering and source.text[offsets[covering[0]][0] : offsets[covering[-1]][1]].strip() == match[0]:
                return vocabulary.strip_word_start(source.ids[covering[0] : covering[-1] + 1])
    return None
