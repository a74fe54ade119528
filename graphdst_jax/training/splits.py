"""The train and dev splits of a run. A stored run keeps those that it started with."""

import contextlib
import dataclasses
import logging
from pathlib import Path

import msgspec

from graphdst_jax.config import Config
from graphdst_jax.data.corpus import Corpus, Dialogue
from graphdst_jax.data.splitting import hold_out_by_seed, hold_out_dialogues
from graphdst_jax.errors import UserError
from graphdst_jax.run_layout import DESCRIPTION
from graphdst_jax.training.run_directory import RunRecord, compute_split_fingerprint, read_run_record
from graphdst_jax.utils.storage import compute_digest
from graphdst_jax.weights.bundle import Model, Provenance
from graphdst_jax.weights.model_files import find_model_directory, read_description

log = logging.getLogger(__name__)


def ensure_dev_split(corpus: Corpus, config: Config, run_directory: Path | None = None) -> Corpus:
    """`corpus`, with a dev split held out of train if it has none.

    The split is that of the run in `run_directory`, or of the model in `init_from`, if that used these dialogues.
    """
    stored = read_run_record(run_directory) if run_directory else None
    corpus = (
        _restore_format_1_text(corpus)
        if stored and stored.format_version == 1 and not _has_stored_text(corpus, stored)
        else corpus
    )
    dialogues = corpus.split("train")
    if corpus.splits.get("dev"):
        return corpus
    if stored and stored.format_version == 1:
        parts = hold_out_by_seed(dialogues, stored.config.train.dev_share, stored.config.seed)
        if compute_split_fingerprint(_replace_splits(corpus, *parts), "dev") == stored.data["dev"]:
            return _log_hold_out(_replace_splits(corpus, *parts))
    for origin in filter(None, [run_directory and run_directory / DESCRIPTION, config.init_from]):
        with contextlib.suppress(UserError):  # a missing parent is reported where it is needed
            if same_parts := _hold_out_like(read_description(find_model_directory(origin)).provenance, dialogues):
                return _log_hold_out(_replace_splits(corpus, *same_parts))
    return _log_hold_out(_replace_splits(corpus, *hold_out_dialogues(dialogues, config.train.dev_share)))


def record_dev_dialogues(model: Model, corpus: Corpus) -> Model:
    """`model`, with the digests of the dev split in its provenance."""
    digests = tuple(sorted(map(_compute_dialogue_digest, corpus.split("dev"))))
    return dataclasses.replace(model, provenance=msgspec.structs.replace(model.provenance, dev_dialogues=digests))


def _hold_out_like(origin: Provenance, dialogues: list[Dialogue]) -> tuple[list[Dialogue], list[Dialogue]] | None:
    """The kept and the held-out dialogues of the model with this provenance, if `dialogues` has its dev split."""
    if not origin.dev_dialogues:  # format 1 drew them by its seed
        return (
            hold_out_by_seed(dialogues, origin.config["train"]["dev_share"], origin.config["seed"])
            if origin.config and origin.version == "0.1.0"
            else None
        )
    digests, dev_digests = [*map(_compute_dialogue_digest, dialogues)], set(origin.dev_dialogues)
    if not dev_digests < set(digests):
        return None
    kept, held = (
        [d for d, digest in zip(dialogues, digests, strict=True) if (digest in dev_digests) == side]
        for side in (False, True)
    )
    return kept, held


def _compute_dialogue_digest(dialogue: Dialogue) -> str:
    return compute_digest(dialogue.id, [turn.user for turn in dialogue.turns])[:12]


def _replace_splits(corpus: Corpus, train: list[Dialogue], dev: list[Dialogue]) -> Corpus:
    return msgspec.structs.replace(corpus, splits=corpus.splits | {"train": train, "dev": dev})


def _log_hold_out(corpus: Corpus) -> Corpus:
    held, kept = len(corpus.splits["dev"]), len(corpus.splits["train"])
    log.info("no dev split: holding out %d of %d training dialogues (train.dev_share)", held, held + kept)
    return corpus


def _has_stored_text(corpus: Corpus, stored: RunRecord) -> bool:
    splits = [split for split in ("train", "dev") if corpus.splits.get(split)]
    return corpus.schema.normaliser == "none" or all(
        compute_split_fingerprint(corpus, s) == stored.data[s] for s in splits
    )


def _restore_format_1_text(corpus: Corpus) -> Corpus:
    """Format 1's normaliser replaced "b and b" inside words too, and its runs store a fingerprint of that text."""

    def restore_text(text: str) -> str:
        return text.replace("b and b", "bed and breakfast")

    def restore_dialogue(dialogue: Dialogue) -> Dialogue:
        turns = (
            msgspec.structs.replace(t, system=restore_text(t.system), user=restore_text(t.user)) for t in dialogue.turns
        )
        return Dialogue(dialogue.id, list(turns))

    restored = {
        split: [*map(restore_dialogue, corpus.splits[split])] for split in ("train", "dev") if split in corpus.splits
    }
    return msgspec.structs.replace(corpus, splits=corpus.splits | restored)
