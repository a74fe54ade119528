"""What a file's name says about its split."""

import re
from typing import NamedTuple

SPLIT_WORDS = (
    dict.fromkeys(["train", "training"], "train")
    | dict.fromkeys(["dev", "devel", "development", "val", "valid", "validate", "validation"], "dev")
    | dict.fromkeys(["test", "testing"], "test")
)
DATA_EXTENSION = r"\.(json|jsonl|ndjson|jsonlines|jl)(\.gz)?"

_NEUTRAL_WORDS = "set|split|data|dataset|corpus|dials|dialogs?|dialogues?|conversations|part|shard|chunk|batch|of"
_SPLIT_WORD = re.compile(f"({'|'.join(SPLIT_WORDS)})(?:{_NEUTRAL_WORDS})?")


class ParsedName(NamedTuple):
    """The splits that a name mentions, and its words that are neither split words nor neutral."""

    splits: tuple[str, ...]
    family: tuple[str, ...]


def parse_name(name: str) -> ParsedName:
    """`woz_validate_en.json` mentions dev, and is of the family (woz, en). Digits are ignored."""
    splits, family = [], []
    for word in re.findall(r"[^\W\d_]+", re.sub(rf"({DATA_EXTENSION})?(\.zip)?$", "", name.lower())):
        if match := _SPLIT_WORD.fullmatch(word):
            splits.append(SPLIT_WORDS[match[1]])
        elif not re.fullmatch(_NEUTRAL_WORDS, word):
            family.append(word)
    return ParsedName(tuple(dict.fromkeys(splits)), tuple(family))


def infer_split(name: str) -> str | None:
    """The first split that `name` mentions, if any."""
    return next(iter(parse_name(name).splits), None)
