"""What a corpus holds, split by split."""

import logging
import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from graphdst_jax.data.corpus import Corpus, Dialogue, collect_used_slots, iterate_gold_transitions
from graphdst_jax.data.splitting import find_training_duplicates
from graphdst_jax.history import format_turn, select_context
from graphdst_jax.schema import SPLITS, Schema, canonicalise_value
from graphdst_jax.topology import GraphSize, measure_graph

log = logging.getLogger(__name__)

MAX_INPUT_TOKENS = 512

_LOGGED_FILES = 20
# BERT's tokenizer gives at least one token for each word, punctuation mark and Chinese character.
_TOKEN = re.compile(rf"[^\s{re.escape(string.punctuation)}\u4e00-\u9fff]+|\S")


def log_exclusions(corpus: Corpus, splits: Iterable[str]) -> None:
    """Log the protocol, the unread files, and all that was left out of each of `splits`."""
    if corpus.protocol != "none":
        log.info("read under --protocol %s", corpus.protocol)
    if names := corpus.unread_files:
        remainder = (
            f" and {len(names) - _LOGGED_FILES} more, which `data stats --json` lists" if names[_LOGGED_FILES:] else ""
        )
        log.warning("not read: %s%s", ", ".join(names[:_LOGGED_FILES]), remainder)
    for spelling, slot in corpus.respelled_slots.items():
        log.info("the slot %r is read as %r", spelling, slot)
    for split in splits:
        for reason, count in (corpus.left_out.get(split, {}) | corpus.skipped.get(split, {})).items():
            log.info("left out of %s: %s (%d)", split, reason, count)
        for slot, count in _count_slots_not_in_train(corpus, split).items():
            log.warning("%s has the slot %s, which train never fills (%d turns)", split, slot, count)
        for slot, count in _count_disallowed_labels(corpus, split).items():
            log.warning("%s has values of %s that the schema does not allow (%d turns)", split, slot, count)


def list_reported_splits(corpus: Corpus) -> list[str]:
    """The splits that have dialogues, or of which all were left out."""
    return [split for split in SPLITS if split in corpus.splits or split in corpus.left_out]


def _count_slots_not_in_train(corpus: Corpus, split: str) -> dict[str, int]:
    if split == "train" or "train" not in corpus.splits:
        return {}
    counts = Counter(
        slot for dialogue in corpus.splits.get(split, []) for turn in dialogue.turns for slot in turn.labels
    )
    for dialogue in corpus.splits["train"]:
        for slot in collect_used_slots([dialogue]):
            del counts[slot]
        if not counts:  # usually after a few dialogues
            break
    return {str(slot): counts[slot] for slot in sorted(counts)}


def _count_disallowed_labels(corpus: Corpus, split: str) -> dict[str, int]:
    dialogues = corpus.splits.get(split, []) if corpus.schema.constraints else []
    labels = Counter(label for dialogue in dialogues for turn in dialogue.turns for label in turn.labels.items())
    counts: Counter[str] = Counter()
    for (slot, choices), count in sorted(labels.items()):
        if not any(corpus.schema.find_allowed_value(slot, choice) for choice in choices):
            counts[str(slot)] += count
    return dict(counts)


def compute_corpus_stats(corpus: Corpus) -> dict[str, dict[str, Any]]:
    """The counts, copyable fractions and mean graph size of each split."""
    training_values = {
        canonicalise_value(choices[0])
        for dialogue in corpus.splits.get("train", [])
        for choices in {choices for turn in dialogue.turns for choices in turn.labels.values()}
    }
    return {
        split: _compute_split_stats(corpus.splits.get(split, []), corpus.schema, training_values)
        | {
            "dialogues_also_in_train": None if split == "train" else _count_training_duplicates(corpus, split),
            "protocol": corpus.protocol,
            "left_out": corpus.left_out.get(split, {}),
            "skipped": corpus.skipped.get(split, {}),
            "slots_not_in_train": _count_slots_not_in_train(corpus, split),
            "disallowed_labels": _count_disallowed_labels(corpus, split),
            "respelled_slots": corpus.respelled_slots,
            "unread_files": list(corpus.unread_files),
        }
        for split in list_reported_splits(corpus)
    }


def _count_training_duplicates(corpus: Corpus, split: str) -> int:
    copies, coincidence_count = find_training_duplicates(corpus, split)
    return len(copies) + coincidence_count


def _exceeds_input(texts: Sequence[str]) -> bool:
    text = " ".join(texts)
    return len(text) > MAX_INPUT_TOKENS and len(_TOKEN.findall(text)) > MAX_INPUT_TOKENS


def _compute_split_stats(dialogues: Sequence[Dialogue], schema: Schema, training_values: set[str]) -> dict[str, Any]:
    graphs = []
    truncated_count = 0
    copyable, writable = [], []
    for dialogue in dialogues:
        texts = [format_turn(turn.system, turn.user) for turn in dialogue.turns]
        for index, (state, changes) in enumerate(iterate_gold_transitions(dialogue, schema)):
            truncated_count += _exceeds_input([*select_context(texts, index, ""), *state.values()])
            if (size := measure_graph(state)).nodes:
                graphs.append(size)
            if updated := [slot for slot, change in changes.items() if change.operation == "update"]:
                visible = canonicalise_value(";".join([*select_context(texts, index, ""), *state.values()]))
                for slot in updated:
                    choices = [canonicalise_value(choice) for choice in dialogue.turns[index].labels[slot]]
                    copyable.append(any(choice in visible for choice in choices))
                    writable.append(copyable[-1] or not training_values.isdisjoint(choices))
    return {
        "dialogues": len(dialogues),
        "turns": sum(len(dialogue.turns) for dialogue in dialogues),
        "truncated_turns": truncated_count,
        "updates": len(copyable),
        "copyable_values": _compute_rounded_mean(copyable, 4),
        "writable_values": _compute_rounded_mean(writable, 4),
        "graph": {
            name: _compute_rounded_mean([graph[column] for graph in graphs], 2)
            for column, name in enumerate(GraphSize._fields)
        },
    }


def _compute_rounded_mean(values: Sequence[float], digits: int) -> float | None:
    return round(fmean(values), digits) if values else None
