"""Turning a file's labels into a schema's: one spelling for each slot, and no empty values."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from graphdst_jax.data.raw import RawLabel
from graphdst_jax.errors import UserError
from graphdst_jax.schema import is_empty_value
from graphdst_jax.slots import Slot, canonicalise_name, canonicalise_slot
from graphdst_jax.state import Labels

# Gives the label in the schema's spelling, or the reason to skip it.
LabelRule = Callable[[RawLabel], RawLabel | str]


def drop_empty_choices(label: RawLabel, empty_values: Collection[str]) -> RawLabel | str:
    """`label` without `empty_values`, or the reason to skip it if it has no other."""
    slot, choices = label
    filled = tuple(choice for choice in choices if not is_empty_value(choice, empty_values))
    return (slot, filled) if filled else f"labels with the empty value '{choices[0].lower()}'"


class LabelResolver:
    """Applies `rule` to the labels of each turn, once for each distinct label."""

    def __init__(self, rule: LabelRule) -> None:
        self._rule = rule
        self._results: dict[RawLabel, RawLabel | str] = {}

    def resolve_labels(self, raw_labels: list[RawLabel], skipped: Counter[str]) -> Labels:
        """The labels of one turn. Each that is dropped is counted in `skipped`, by reason."""
        labels: Labels = {}
        for raw_label in raw_labels:
            if (result := self._results.get(raw_label)) is None:
                result = self._results[raw_label] = self._rule(raw_label)
            if isinstance(result, str):
                skipped[result] += 1
                continue
            slot, choices = result
            if slot in labels:
                if labels[slot] != choices:
                    self._require_one_spelling(slot, raw_labels)
                skipped["labels of a slot that the turn repeats"] += 1
            labels[slot] = choices
        return labels

    def list_respellings(self) -> dict[str, str]:
        """Each spelling that the rule changed, with its replacement."""
        pairs = {(label[0], result[0]) for label, result in self._results.items() if not isinstance(result, str)}
        return {str(spelling): str(slot) for spelling, slot in sorted(pairs) if spelling != slot}

    def _require_one_spelling(self, slot: Slot, raw_labels: list[RawLabel]) -> None:
        spellings = {label[0] for label in raw_labels if self._results.get(label, " ")[0] == slot}
        if len(spellings) > 1:
            names = " and ".join(repr(str(spelling)) for spelling in sorted(spellings))
            raise UserError(f"{names} are spellings of one slot, but have different values")


def choose_spellings(counts: Mapping[Slot, int]) -> dict[Slot, Slot]:
    """Map each spelling in `counts` to its slot's most frequent domain and name."""
    domains = _choose_most_frequent((canonicalise_name(slot.domain), slot.domain, n) for slot, n in counts.items())
    names = _choose_most_frequent((canonicalise_slot(slot), slot.name, n) for slot, n in counts.items())
    return {slot: Slot(domains[canonicalise_name(slot.domain)], names[canonicalise_slot(slot)]) for slot in counts}


def _choose_most_frequent[K](spellings: Iterable[tuple[K, str, int]]) -> dict[K, str]:
    totals: Counter[tuple[K, str]] = Counter()
    for key, spelling, count in spellings:
        totals[key, spelling] += count
    # The last entry of a key wins. Ties go to the shortest spelling, then to lower case.
    return dict(sorted(totals, key=lambda entry: (totals[entry], -len(entry[1]), entry[1])))
