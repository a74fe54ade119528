"""Which split each dialogue of a file belongs to."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from graphdst_jax.data.corpus import canonicalise_id
from graphdst_jax.data.discovery import CorpusFiles, DataFile
from graphdst_jax.data.file_names import SPLIT_WORDS, infer_split, parse_name
from graphdst_jax.data.files import File, read_json, read_text
from graphdst_jax.data.formats import convlab, multiwoz, sgd
from graphdst_jax.data.multiwoz_protocol import is_multiwoz_id
from graphdst_jax.data.raw import RawDialogue
from graphdst_jax.errors import UserError

MISSING_IDS = "listed ids that the data lacks"


def assign_named_splits(data_file: DataFile, corpus_format: ModuleType, dialogues: Sequence[RawDialogue]) -> None:
    """Set each dialogue's split from the file's name, its own record or its directory; None if none names one."""
    file, file_split = data_file
    parent_name = Path(str(file)).absolute().parent.name
    is_split_directory = not parse_name(parent_name).family and not parse_name(file.name).family
    directory_split = infer_split(parent_name) if corpus_format is sgd or is_split_directory else None
    own_splits = [SPLIT_WORDS.get(str(dialogue.split).strip().lower()) for dialogue in dialogues]
    names_splits = any(own_splits) and (corpus_format is convlab or not file_split)
    for dialogue, own_split in zip(dialogues, own_splits, strict=True):
        if names_splits and not own_split:
            raise UserError(f"{dialogue.location}: its split is {dialogue.split!r}; expected train, dev or test")
        dialogue.split = own_split if names_splits else file_split or directory_split


def assign_listed_splits(file: File, dialogues: Sequence[RawDialogue], id_lists: Sequence[File]) -> Counter[str]:
    """Set the split of dialogues in MultiWOZ's layout from the id lists. Return each split's count of missing ids."""
    listed: dict[str, set[str]] = {}
    for id_list in id_lists:
        listed.setdefault("test" if id_list.name.lower().startswith("test") else "dev", set()).update(
            _read_ids(id_list)
        )
    for prefix, split in (("val", "dev"), ("test", "test")):
        if split not in listed:
            raise UserError(f"{file}: {prefix}ListFile.txt (or .json), the ids of the {split} split, is not beside it")
    if shared := listed["dev"] & listed["test"]:
        raise UserError(f"{file}: the dev and test lists share {len(shared):,} ids, such as {min(shared)}")
    ids = [canonicalise_id(dialogue.id) for dialogue in dialogues]
    for dialogue, dialogue_id in zip(dialogues, ids, strict=True):
        dialogue.split = next((split for split in listed if dialogue_id in listed[split]), "train")
    found = {dialogue.split for dialogue in dialogues}
    for split, listed_ids in listed.items():
        # The unlisted dialogues may be this split's under other ids, so they must not be trained on.
        if listed_ids and split not in found and "train" in found:
            raise UserError(
                f"{file}: the {split} split is empty: none of the {len(listed_ids):,} ids in its list file, such as "
                f"{min(listed_ids)}, is in the data, whose ids are like {dialogues[0].id}"
            )
    return +Counter({split: len(listed_ids.difference(ids)) for split, listed_ids in listed.items()})


def needs_id_lists(files: CorpusFiles, corpus_format: ModuleType, dialogues: Sequence[RawDialogue]) -> bool:
    """Whether id lists must split `dialogues`. Without them, MultiWOZ's dev and test would be trained on."""
    name = files.data[0].file.name
    if files.id_lists and not infer_split(name) and (corpus_format is multiwoz or name.lower().startswith("data.")):
        return True
    return corpus_format is multiwoz and any(not each.split and is_multiwoz_id(each.id) for each in dialogues)


def _read_ids(file: File) -> set[str]:
    text = read_text(file)
    ids = read_json(file, list[str]) if text.lstrip().startswith("[") else text.replace(",", " ").split()
    return {canonicalise_id(dialogue_id.strip("\"'")) for dialogue_id in ids}
