"""Which slots a corpus or a model has, and how its text and values are treated."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Literal

import msgspec

from graphdst_jax.slots import Slot, SlotMatcher
from graphdst_jax.utils.storage import compute_digest

Normaliser = Literal["none", "multiwoz", "multiwoz-2.4"]
Protocol = Literal["multiwoz", "multiwoz-2.4", "none"]

DONTCARE = "dontcare"
EMPTY_VALUES = ("none", "not mentioned")


class Constraint(msgspec.Struct, frozen=True, omit_defaults=True):
    """A slot may hold one of `values`, a text that `pattern` matches whole, or dontcare."""

    slot: Slot
    values: tuple[str, ...] = ()
    pattern: str | None = None


class Schema(msgspec.Struct, frozen=True, dict=True):
    """The slots, in the model's order, and the rules for their values."""

    slots: tuple[Slot, ...]
    normaliser: Normaliser = "none"
    exact_match: bool = False  # otherwise values are compared without case and spacing
    empty_values: tuple[str, ...] = EMPTY_VALUES  # in lower case; a blank value is always empty
    constraints: tuple[Constraint, ...] = ()

    @cached_property
    def domains(self) -> tuple[str, ...]:
        """The domains, in order of their first slot."""
        return tuple(dict.fromkeys(slot.domain for slot in self.slots))

    @cached_property
    def slot_names(self) -> tuple[str, ...]:
        """The names without their domains: the graph has one edge type for each."""
        return tuple(dict.fromkeys(slot.name for slot in self.slots))

    @cached_property
    def slot_index(self) -> dict[Slot, int]:
        """Each slot's index in `slots`."""
        return {slot: index for index, slot in enumerate(self.slots)}

    @cached_property
    def slot_domains(self) -> tuple[int, ...]:
        """Each slot's index into `domains`."""
        return tuple(self.domains.index(slot.domain) for slot in self.slots)

    @cached_property
    def slot_constraints(self) -> dict[Slot, Constraint]:
        """The constraint of each slot that has one."""
        return {constraint.slot: constraint for constraint in self.constraints}

    @cached_property
    def _slot_matcher(self) -> SlotMatcher:
        return SlotMatcher(self.slots)

    def find_slot(self, slot: Slot) -> Slot | None:
        """This schema's spelling of `slot`, or None if it has no such slot."""
        return self._slot_matcher.find_slot(slot)

    def find_allowed_value(self, slot: Slot, value: str) -> str | None:
        """`value`, spelled as the slot's constraint lists it. None if the constraint excludes it."""
        constraint = self.slot_constraints.get(slot)
        if constraint is None or value == DONTCARE or value in constraint.values:
            return value
        if constraint.pattern and re.fullmatch(constraint.pattern, value):
            return value
        key = canonicalise_value(value)
        return next((allowed for allowed in constraint.values if canonicalise_value(allowed) == key), None)

    def compute_fingerprint(self) -> str:
        """The digest that runs store, of the three fields that shape a model's inputs and targets."""
        return compute_digest({"slots": self.slots, "normaliser": self.normaliser, "exact_match": self.exact_match})

    def matches_label(self, value: str | None, choices: Iterable[str]) -> bool:
        """Whether `value` equals one of `choices`, by this schema's rule."""
        if value is None:
            return False
        return value in choices or (
            not self.exact_match and canonicalise_value(value) in map(canonicalise_value, choices)
        )


def is_empty_value(value: str | None, empty_values: Collection[str] = EMPTY_VALUES) -> bool:
    """Whether `value` stands for an empty slot: it is None, blank, or one of `empty_values` in any case."""
    words = (value or "").lower().split()
    return not words or " ".join(words) in empty_values


def canonicalise_value(value: str) -> str:
    """Without case and spacing, and with accents composed: macOS and some editors save them as separate marks."""
    return "".join(unicodedata.normalize("NFC", value.casefold()).split())


SPLITS = ("train", "dev", "test")
