"""Builds a corpus from raw dialogues, and counts all that it leaves out."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from graphdst_jax.data import multiwoz_protocol
from graphdst_jax.data.corpus import Corpus, Dialogue, Turn
from graphdst_jax.data.labels import LabelResolver, LabelRule, choose_spellings, drop_empty_choices
from graphdst_jax.data.normalise import normalise_text
from graphdst_jax.data.raw import RawDialogue, RawLabel
from graphdst_jax.data.schema_file import SCHEMA_FILE, SchemaFile
from graphdst_jax.data.validation import MAX_SLOTS, validate_dialogue
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.schema import SPLITS, Constraint, Normaliser, Protocol, Schema
from graphdst_jax.slots import Slot, canonicalise_name


class _CorpusBuilder:
    def __init__(self, schema: Schema, rule: LabelRule, labelled: bool) -> None:
        self.left_out: dict[str, Counter[str]] = defaultdict(Counter)
        self._schema, self._resolver, self._labelled = schema, LabelResolver(rule), labelled
        self._domains = {canonicalise_name(domain): domain for domain in schema.domains}
        self._find_domain = functools.cache(self._spell_domain)
        self._dialogues: dict[str, dict[str, Dialogue]] = defaultdict(dict)
        self._skipped: dict[str, Counter[str]] = defaultdict(Counter)
        self._left_out_turns: dict[str, dict[str, dict[int, str]]] = defaultdict(dict)

    def _spell_domain(self, domain: str) -> str:
        return domain if domain in self._schema.domains else self._domains.get(canonicalise_name(domain), domain)

    def add_dialogue(self, raw: RawDialogue, left_out_indices: Sequence[int] = ()) -> None:
        """Add `raw` without the turns at `left_out_indices`; nothing if those are all its turns."""
        split = raw.split or "train"
        with prefix_errors(raw.location):
            if raw.id in self._dialogues[split]:
                raise UserError(f"this id is repeated in the {split} split")
            left_out = {index: raw.turns[index].user for index in left_out_indices}
            if raw.unanswered is not None:
                left_out[len(raw.turns)] = raw.unanswered
            if left_out:
                self._left_out_turns[split][raw.id] = left_out
            turns = [self._convert_turn(raw, index, split) for index in range(len(raw.turns)) if index not in left_out]
            if turns or not left_out:
                self._skipped[split].update(raw.skipped)
                self._dialogues[split][raw.id] = validate_dialogue(Dialogue(raw.id, turns))

    def _convert_turn(self, raw: RawDialogue, index: int, split: str) -> Turn:
        turn = raw.turns[index]
        if turn.labels is None and self._labelled:
            raise UserError(f"turn {index + 1} has no state; write {{}} if it is empty")
        try:
            labels = None if turn.labels is None else self._resolver.resolve_labels(turn.labels, self._skipped[split])
        except UserError as error:
            raise UserError(f"turn {index + 1}: {error}") from error
        return Turn(turn.system, turn.user, labels, self._find_domain(turn.domain) if turn.domain else None)

    def build_corpus(self, keep_unused_slots: bool, protocol: Protocol) -> Corpus:
        return Corpus(
            self._schema,
            {split: list(self._dialogues[split].values()) for split in SPLITS if self._dialogues[split]},
            keep_unused_slots,
            _sort_counts(self.left_out),
            protocol,
            _sort_counts(self._skipped),
            dict(self._left_out_turns),
            self._resolver.list_respellings(),
        )


def _sort_counts(counts: Mapping[str, Counter[str]]) -> dict[str, dict[str, int]]:
    return {split: dict(sorted((+counts[split]).items())) for split in SPLITS if +counts.get(split, Counter())}


def assemble_plain_corpus(
    dialogues: Sequence[RawDialogue], declared: SchemaFile, labelled: bool, allow_training_values: bool
) -> Corpus:
    """A corpus with the slots of `declared` or, if it lists none, those that the dialogues fill.

    Args:
        allow_training_values: Add training labels to the allowed values. MultiWOZ 2.2's schema lacks some.
    """
    normaliser = declared.normaliser if declared.text_is_normalised else "none"
    schema = Schema(declared.list_slots(), normaliser, declared.exact_match, declared.list_empty_values())
    spellings = {} if declared.slots is not None else choose_spellings(_count_filled_slots(dialogues, schema))
    schema = msgspec.structs.replace(schema, slots=schema.slots or tuple(sorted(set(spellings.values()))))
    if len(schema.slots) > MAX_SLOTS:
        raise UserError(f"the corpus has {len(schema.slots):,} slots; the limit is {MAX_SLOTS:,}")

    def resolve_label(label: RawLabel) -> RawLabel | str:
        if isinstance(filled := drop_empty_choices(label, schema.empty_values), str):
            return filled
        if slot := spellings.get(label[0]) or schema.find_slot(label[0]):
            return slot, filled[1]
        raise UserError(f"it has the slot {label[0]}, which {SCHEMA_FILE} does not list")

    builder = _CorpusBuilder(schema, resolve_label, labelled)
    for dialogue in dialogues:
        builder.left_out[dialogue.split or "train"]["final turns with no reply"] += dialogue.unanswered is not None
        builder.add_dialogue(dialogue)
    corpus = builder.build_corpus(declared.keep_unused_slots and declared.slots is not None, "none")
    constraints = _match_constraints(declared.list_constraints(), corpus, allow_training_values)
    corpus = msgspec.structs.replace(corpus, schema=msgspec.structs.replace(schema, constraints=constraints))
    return corpus.normalise_for(declared.normaliser)


def _count_filled_slots(dialogues: Sequence[RawDialogue], schema: Schema) -> Counter[Slot]:
    """Only training labels add to a count, so that editing dev or test does not respell a run's slots."""
    counts: Counter[Slot] = Counter()
    for is_training in (True, False):
        selected = (dialogue for dialogue in dialogues if (dialogue.split in (None, "train")) == is_training)
        labels = Counter(label for dialogue in selected for turn in dialogue.turns for label in turn.labels or ())
        for label, count in labels.items():
            if not isinstance(drop_empty_choices(label, schema.empty_values), str):
                counts[label[0]] += count * is_training
        if len(counts) > 10 * MAX_SLOTS:  # more than spellings can explain, and costly to match
            raise UserError(f"the corpus has {len(counts):,} slots; the limit is {MAX_SLOTS:,}")
    return counts


def _match_constraints(
    constraints: Sequence[Constraint], corpus: Corpus, allow_training_values: bool
) -> tuple[Constraint, ...]:
    matched = {
        slot: msgspec.structs.replace(constraint, slot=slot)
        for constraint in constraints
        if (slot := corpus.schema.find_slot(constraint.slot))
    }
    if matched and allow_training_values:
        schema = msgspec.structs.replace(corpus.schema, constraints=tuple(matched.values()))
        training = corpus.splits.get("train", [])
        for slot, choices in sorted(
            {label for each in training for turn in each.turns for label in turn.labels.items()}
        ):
            if schema.find_allowed_value(slot, choices[0]) is None and choices[0] not in matched[slot].values:
                matched[slot] = Constraint(slot, (*matched[slot].values, choices[0]), matched[slot].pattern)
    return tuple(matched[slot] for slot in sorted(matched))


def assemble_multiwoz_corpus(
    dialogues: Sequence[RawDialogue], protocol: Protocol, labelled: bool, is_preprocessed: bool
) -> Corpus:
    """A corpus under the MultiWOZ protocol. TRADE's files are preprocessed: normalised, and without some dialogues."""
    schema = msgspec.structs.replace(multiwoz_protocol.SCHEMA, normaliser=protocol)
    normaliser: Normaliser = "none" if is_preprocessed else protocol

    def resolve_label(label: RawLabel) -> RawLabel | str:
        if isinstance(filled := drop_empty_choices(label, schema.empty_values), str):
            return filled
        if (slot := schema.find_slot(label[0])) is None:
            return f"{multiwoz_protocol.UNTRACKED_LABELS} {label[0]}"
        corrected = (multiwoz_protocol.correct_label(slot, choice, normaliser) for choice in filled[1])
        choices = tuple(dict.fromkeys(filter(None, corrected)))
        return (slot, choices) if choices else "labels that the protocol corrects to empty"

    builder = _CorpusBuilder(schema, resolve_label, labelled)
    for dialogue in dialogues:
        left_out, reason = builder.left_out[dialogue.split or "train"], None
        if not is_preprocessed:
            dialogue.transform_text(functools.partial(normalise_text, normaliser=normaliser))
            reason = multiwoz_protocol.find_exclusion_reason(dialogue)
        if reason:
            left_out[reason] += 1
            builder.add_dialogue(dialogue, range(len(dialogue.turns)))
            continue
        indices = [
            index
            for index, turn in enumerate(dialogue.turns)
            if turn.domain is not None and not multiwoz_protocol.is_tracked_domain(turn.domain)
        ]
        left_out["turns outside the five domains"] += len(indices)
        left_out["dialogues with no turn in the five domains"] += len(indices) == len(dialogue.turns)
        if dialogue.turns:
            builder.add_dialogue(dialogue, indices)
    return builder.build_corpus(True, protocol)
