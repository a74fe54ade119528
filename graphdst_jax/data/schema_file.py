"""Reading and writing schema.json."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from graphdst_jax.data.corpus import Corpus
from graphdst_jax.data.files import File, read_json
from graphdst_jax.data.formats import sgd
from graphdst_jax.data.raw import parse_choices
from graphdst_jax.data.validation import MAX_VALUE_CHARACTERS, validate_text
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.schema import EMPTY_VALUES, Constraint, Normaliser, canonicalise_value
from graphdst_jax.slots import Slot, SlotMatcher
from graphdst_jax.state import flatten_state, nest_state
from graphdst_jax.utils.storage import encode_json, validate_format_version

FORMAT_VERSION = 2
SCHEMA_FILE = "schema.json"

_CONSTRAINT_WORDS = re.compile("value|pattern|regex|constraint|enum|allowed", re.IGNORECASE)


class SchemaFile(msgspec.Struct):
    """The content of schema.json."""

    slots: dict[str, list[str]] | None = None
    normaliser: Normaliser = "none"
    text_is_normalised: bool = False
    exact_match: bool = False
    keep_unused_slots: bool = True
    empty_values: list[str] | None = None
    values: dict[str, dict[str, list[str | bool | None]]] = {}
    patterns: dict[str, dict[str, str]] = {}
    format_version: int | str = FORMAT_VERSION

    def list_slots(self) -> tuple[Slot, ...]:
        """The declared slots, in order."""
        return tuple(Slot(domain, name) for domain, names in (self.slots or {}).items() for name in names)

    def list_constraints(self) -> tuple[Constraint, ...]:
        """A constraint for each slot that has allowed values or a pattern, in the spelling of `slots` if given."""
        matcher = SlotMatcher(self.list_slots())
        constraints: dict[Slot, Constraint] = {}
        values, patterns = flatten_state(self.values), flatten_state(self.patterns)
        for spelling in sorted(values | patterns):
            if (slot := spelling if self.slots is None else matcher.find_slot(spelling)) is None:
                raise UserError(f"`values` or `patterns` has the slot {spelling}, which `slots` does not list")
            if slot in constraints:
                raise UserError(f"`values` and `patterns` spell the slot {slot} in two ways")
            constraints[slot] = Constraint(slot, parse_choices(values.get(spelling)), patterns.get(spelling))
        return tuple(constraints[slot] for slot in sorted(constraints))

    def list_empty_values(self) -> tuple[str, ...]:
        """By default `none` and `not mentioned`, unless they are allowed values. Format 1 had no empty values."""
        if self.empty_values is not None:
            return tuple(" ".join(value.lower().split()) for value in self.empty_values)
        if str(self.format_version) == "1":
            return ()
        allowed = {canonicalise_value(value) for constraint in self.list_constraints() for value in constraint.values}
        return tuple(value for value in EMPTY_VALUES if canonicalise_value(value) not in allowed)


def read_schema_files(files: Iterable[File]) -> SchemaFile:
    """Read a native schema.json, or the allowed values of SGD's, of which each split has its own."""
    declared = []
    categorical: dict[Slot, list[str | bool | None]] = {}
    for file in files:
        document: Any = read_json(file, object)
        with prefix_errors(file, msgspec.ValidationError):
            if isinstance(document, list):
                for constraint in sgd.parse_constraints(document):
                    known = categorical.get(constraint.slot, [])
                    categorical[constraint.slot] = list(dict.fromkeys([*known, *constraint.values]))
            else:
                declared.append(_parse_native_schema(msgspec.convert(document, dict[str, Any])))
                if declared[-1] != declared[0]:
                    raise UserError(f"it differs from another {SCHEMA_FILE} of the corpus")
    return declared[0] if declared else SchemaFile(values=nest_state(categorical))


def read_constraints(file: File) -> tuple[Constraint, ...]:
    """The allowed values and patterns that a schema.json, native or SGD's, declares."""
    return read_schema_files([file]).list_constraints()


def _parse_native_schema(document: dict[str, Any]) -> SchemaFile:
    keys = SchemaFile.__struct_fields__
    for key in sorted(document.keys() - set(keys)):
        if near := difflib.get_close_matches(key.lower(), keys, n=1, cutoff=0.8):
            raise UserError(f"unknown key {key}; did you mean {near[0]}?")
        if _CONSTRAINT_WORDS.search(key):
            raise UserError(f"unknown key {key}; constraints go under `values` and `patterns`")
    if document.keys().isdisjoint(keys):
        raise UserError(f"it has none of the keys {', '.join(keys)}")
    validate_format_version(document.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    declared = msgspec.convert(document, SchemaFile)
    for domain, names in (declared.slots or {}).items():
        for name in (domain, *names):
            validate_text(name, MAX_VALUE_CHARACTERS, "a name")
        if len(set(names)) < len(names):
            raise UserError(f"domain {domain} lists a slot twice")
    for constraint in declared.list_constraints():
        _validate_constraint(constraint)
    return declared


def _validate_constraint(constraint: Constraint) -> None:
    if not constraint.values and not constraint.pattern:
        raise UserError(f"the slot {constraint.slot} allows no value; remove it from `values` and `patterns`")
    for text in (*constraint.slot, *constraint.values, constraint.pattern or ""):
        validate_text(text, MAX_VALUE_CHARACTERS, "a name, an allowed value or a pattern")
    with prefix_errors(f"the pattern of {constraint.slot} is not a regular expression", re.error, OverflowError):
        re.compile(constraint.pattern or "")


def encode_schema(corpus: Corpus) -> bytes:
    """The schema.json of `corpus`, whose text is normalised already."""
    schema = corpus.schema
    return encode_json(
        SchemaFile(
            {domain: [slot.name for slot in schema.slots if slot.domain == domain] for domain in schema.domains},
            schema.normaliser,
            schema.normaliser != "none",
            schema.exact_match,
            corpus.keep_unused_slots,
            list(schema.empty_values),
            nest_state({each.slot: list(each.values) for each in schema.constraints if each.values}),
            nest_state({each.slot: each.pattern for each in schema.constraints if each.pattern}),
        )
    )
