import copy
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphdst_jax.data import Corpus, Dialogue, Turn, files, load_corpus, write_corpus
from graphdst_jax.errors import UserError
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.utils.cache import load_or_build_entry
from tests.helpers import ROOT, CommandResult, run_cli, write_lines

RECORD = {
    "id": "7",
    "turns": [
        {"system": "", "user": "a café", "state": {"cafe": {"seats": "2", "price": "12.30"}}},
        {"system": "Wi-Fi?", "user": "yes", "state": {"cafe": {"seats": "2", "wifi": "true"}}},
    ],
}
LINE = json.dumps(RECORD, ensure_ascii=False)
SGD = [
    {
        "dialogue_id": "1_0",
        "turns": [
            {
                "speaker": "USER",
                "utterance": "A bus at 5",
                "frames": [
                    {"service": "Bus_1", "state": {"active_intent": "Buy", "slot_values": {"time": ["5", "17:00"]}}}
                ],
            },
            {"speaker": "SYSTEM", "utterance": "Done.", "frames": [{"service": "Bus_1"}]},
            {
                "speaker": "USER",
                "utterance": "And a van",
                "frames": [
                    {"service": "car", "state": {"active_intent": "Rent", "slot_values": {"car-type": ["van"]}}}
                ],
            },
        ],
    }
]
WOZ = [
    {
        "dialogue_idx": 3,
        "dialogue": [
            {
                "system_transcript": "",
                "transcript": "Center, and the phone?",
                "belief_state": [
                    {"slots": [["area", "center"]], "act": "inform"},
                    {"slots": [["slot", "phone"]], "act": "request"},
                ],
            }
        ],
    }
]
CONVLAB = [
    {
        "dialogue_id": "c",
        "data_split": "validation",
        "turns": [
            {"speaker": "system", "utterance": "Hello"},
            {"speaker": "user", "utterance": "Thai", "state": {"restaurant": {"food": "thai|asian", "area": ""}}},
        ],
    }
]


def load_text(directory, content, name="train.jsonl"):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_corpus(directory)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + LINE + "\n",
        LINE + "\r\n",
        "\n  \n" + LINE + "\n\n",
        json.dumps(RECORD, sort_keys=True),
        LINE.replace('"user"', '"note": [1], "user"'),
        LINE.replace('"2"', "2").replace('"12.30"', "12.30").replace('"true"', "true").replace('"7"', "7"),
        LINE.replace('"seats"', '"a": null, "b": "", "c": [], "d": NaN, "seats"').replace(
            '"cafe"', '"x": null, "cafe"'
        ),
        LINE.replace('"2"', '[" 2 "]').replace('"system": "", ', ""),
    ],
)
def test_load_corpus_accepts_jsonl_variants(tmp_path, content):
    assert load_text(tmp_path / "saved", content) == load_text(tmp_path / "clean", LINE + "\n")


def test_archives_are_read_without_extraction(tmp_path):
    clean = load_text(tmp_path / "clean", LINE)
    assert load_text(tmp_path / "gz", gzip.compress(LINE.encode()), "train.jsonl.gz") == clean
    with zipfile.ZipFile(tmp_path / "corpus.zip", "w") as archive:
        archive.writestr("wrapping directory/train.jsonl", LINE)
        archive.writestr("../escaped.txt", "x")
    before = set(tmp_path.rglob("*"))
    assert load_corpus(tmp_path / "corpus.zip") == clean
    assert set(tmp_path.rglob("*")) == before and not (tmp_path.parent / "escaped.txt").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LINE + "\n" + LINE[:-5], ["line 2", "broken JSON"]),
        (LINE + "\n" + LINE, ["line 2", "dialogue 7", "repeated"]),
        (LINE.replace('"user": "yes", ', ""), ["dialogue 7", "`user`", "turns[1]"]),
        (LINE.replace('"system": "Wi-Fi?", ', ""), ["dialogue 7", "turn 2 has no system text"]),
        (LINE.replace('"state"', '"labels"'), ["turn 1 has no state"]),
        (LINE.replace('"wifi"', '"seats"'), ["line 1", "'seats' is repeated"]),
        (LINE.replace("yes", "\\ud800"), ["not valid Unicode"]),
        (LINE.replace("yes", "y" * 100_001), ["turn 2", "the limit is 100,000"]),
        ('{"id": "7", "turns": []}', ["dialogue 7", "0 turns"]),
        ("[" * 100_000, ["line 1"]),
        (LINE.encode("latin-1"), ["not UTF-8"]),
    ],
    ids=range(11),
)
def test_malformed_corpus_error_names_location_and_cause(tmp_path, content, words):
    (tmp_path / "train.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
    assert run_cli("data", "stats", tmp_path).assert_user_error("train.jsonl", *words)


def test_undeclared_slot_is_rejected(tmp_path):
    write_lines(tmp_path / "test.jsonl", RECORD)
    write_lines(tmp_path / "schema.json", {"slots": {"cafe": ["seats", "price"]}})
    assert run_cli("data", "stats", tmp_path).assert_user_error("test.jsonl, line 1, dialogue 7", "cafe-wifi")


def test_misspelled_schema_key_is_rejected(tmp_path):
    write_lines(tmp_path / "test.jsonl", RECORD)
    write_lines(tmp_path / "schema.json", {"slots": {}, "author": "me", "normalizer": "multiwoz"})
    assert run_cli("data", "stats", tmp_path).assert_user_error("did you mean normaliser")


def test_convert_writes_into_working_directory(tmp_path, small_corpus, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_cli("data", "convert", small_corpus, "--out", ".").status == 0
    assert load_corpus(".") == load_corpus(small_corpus)


def test_slot_count_over_limit_is_rejected(tmp_path):
    state = {"wide": {str(index): "x" for index in range(1001)}}
    write_lines(tmp_path / "train.jsonl", {"id": "1", "turns": [{"user": "", "state": state}]})
    assert run_cli("data", "stats", tmp_path).assert_user_error("1,001 slots")


def run_with_memory_limit(*arguments):
    """Half the limit on a file's size, so that a refusal cannot have read the file in."""
    command = ["sh", "-c", 'ulimit -v 524288 && exec "$@"', "sh", sys.executable, "-m", "graphdst_jax", *arguments]
    done = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return CommandResult(done.returncode, done.stdout, done.stderr)


@pytest.mark.parametrize("name", ["train.jsonl.gz", "data.zip", "train_dials.json"])
def test_oversized_file_is_rejected_within_memory_limit(tmp_path, name):
    piece, count = b" " * 2**24, files.MAX_FILE_BYTES // 2**24 + 1
    with (tmp_path / name).open("wb") as file:
        if name.endswith(".gz"):
            file.write(gzip.compress(piece) * count)
        elif name.endswith(".zip"):
            archive = zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
            with archive, archive.open("train.jsonl", "w") as member:
                member.writelines([piece] * count)
        else:
            file.truncate(len(piece) * count)
    assert run_with_memory_limit("data", "stats", tmp_path / name).assert_user_error("limit of 1024 MiB")


@pytest.mark.parametrize(
    ("turns", "words"),
    [
        ([{"user": "x" * 20_000_000, "state": {}}], "the limit is 100,000"),
        ([{"system": "", "user": "", "state": {}}] * 200_000, "1 to 10,000"),
        ([{"user": "", "state": {"d": dict.fromkeys(map(str, range(200_000)), "x")}}], "200,000 slots"),
    ],
    ids=["utterance", "turns", "slots"],
)
def test_oversized_dialogue_is_rejected_within_memory_limit(tmp_path, turns, words):
    file = write_lines(tmp_path / "train.jsonl", {"id": "1", "turns": turns})
    assert run_with_memory_limit("data", "stats", file).assert_user_error(words)


def test_directory_must_contain_exactly_one_corpus(tmp_path):
    assert run_cli("data", "stats", tmp_path).assert_user_error("found no corpus")
    assert run_cli("data", "stats", tmp_path / "absent").assert_user_error("does not exist")
    for name in "ab":
        write_lines(tmp_path / name / "train.jsonl", RECORD)
    assert run_cli("data", "stats", tmp_path).assert_user_error("several corpora")


def test_sgd_reader_keeps_state_across_frames(tmp_path):
    [dialogue] = load_text(tmp_path, json.dumps(SGD), "validation/dialogues_001.json").split("dev")
    bus = {Slot("Bus_1", "time"): ("5", "17:00")}
    assert dialogue.turns == [
        Turn("", "A bus at 5", bus, "Bus_1"),
        Turn("Done.", "And a van", bus | {Slot("car", "type"): ("van",)}, "car"),
    ]


def test_woz_reader_skips_requests_and_multiwoz_corrections(tmp_path):
    corpus = load_text(tmp_path, json.dumps(WOZ), "woz_validate_en.json")
    turn = Turn("", "Center, and the phone?", {Slot("restaurant", "area"): ("center",)})
    assert corpus.splits == {"dev": [Dialogue("3", [turn])]} and corpus.schema.normaliser == "none"


def test_convlab_reader_parses_value_choices(tmp_path):
    turn = Turn("Hello", "Thai", {Slot("restaurant", "food"): ("thai", "asian")})
    assert load_text(tmp_path, json.dumps(CONVLAB), "dialogues.json").splits == {"dev": [Dialogue("c", [turn])]}


@pytest.mark.parametrize(
    ("sample", "dialogues"),
    [
        ("multiwoz20", 20),
        ("multiwoz21", 4),  # the fifth is about the police
        ("multiwoz22", 5),
        ("sgd", 60),
        ("trade", 7),
        ("convlab/multiwoz21", 10),
        ("convlab/woz", 1200),
    ],
)
def test_samples_round_trip_through_native_format(external_data_directory, tmp_path, sample, dialogues):
    corpus = load_corpus(external_data_directory / "samples" / sample)
    assert sum(map(len, corpus.splits.values())) == dialogues
    assert run_cli("data", "convert", external_data_directory / "samples" / sample, "--out", tmp_path).status == 0
    converted = load_corpus(tmp_path)
    assert (converted.schema, converted.splits) == (corpus.schema, corpus.splits)
    assert converted.keep_unused_slots == corpus.keep_unused_slots


def test_text_is_normalised_exactly_once(tmp_path):
    write_lines(tmp_path / "raw" / "test.jsonl", {"id": "1", "turns": [{"user": "Hotels", "state": {}}]})
    write_lines(tmp_path / "raw" / "schema.json", {"slots": {"hotel": ["area"]}, "normaliser": "multiwoz"})
    write_corpus(load_corpus(tmp_path / "raw"), tmp_path / "converted")
    shutil.copy(tmp_path / "converted/test.jsonl", tmp_path / "converted/test-subset.jsonl")
    for data in ("raw", "converted", "converted/test.jsonl", "converted/test-subset.jsonl"):
        assert load_corpus(tmp_path / data).normalise_for("multiwoz").split("test")[0].turns[0].user == "hotel -s"


def test_convert_rejects_non_empty_directory(tmp_path):
    write_lines(tmp_path / "train.jsonl", RECORD)
    assert run_cli("data", "convert", tmp_path, "--out", tmp_path).assert_user_error("not an empty directory")


def test_stats_report_copyable_and_writable_values(tmp_path):
    write_lines(
        tmp_path / "test.jsonl",
        {"id": "1", "turns": [{"user": "Thai", "state": {"r": {"a": "thai", "b": "x", "c": "y"}}}]},
    )
    write_lines(tmp_path / "train.jsonl", {"id": "1", "turns": [{"user": "", "state": {"r": {"b": "x"}}}]})
    stats = run_cli("data", "stats", tmp_path, "--json").json["test"]
    assert (stats["copyable_values"], stats["writable_values"]) == (0.3333, 0.6667)
    assert "writable values" in run_cli("data", "stats", tmp_path).out


def test_value_equality_ignores_unicode_form_and_spaces(tmp_path):
    turns = [
        {"system": "", "user": user, "state": {"r": {"a": value}}}
        for user, value in [("le caf\u00e9", "Le\u00a0Cafe\u0301"), ("thanks", "Le Caf\u00e9")]
    ]
    file = write_lines(tmp_path / "test.jsonl", {"id": "1", "turns": turns})
    stats = run_cli("data", "stats", file, "--json").json["test"]
    assert (stats["updates"], stats["copyable_values"]) == (1, 1)


def test_cache_is_keyed_by_content_and_rebuilds_corrupt_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDST_CACHE", str(tmp_path / "cache"))
    assert load_text(tmp_path / "data", LINE) != load_text(tmp_path / "data", LINE.replace("yes", "yep"))
    assert (
        load_or_build_entry("things", "key", lambda: b"first")
        == load_or_build_entry("things", "key", lambda: b"second")
        == b"first"
    )
    [entry] = (tmp_path / "cache" / "things").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert load_or_build_entry("things", "key", lambda: b"third") == b"third"


SLOTS = (Slot("Taxi-cab", "leave at"), Slot("Taxi", "cab-leave at"), Slot("ホテル", "名前"))
values = st.text(min_size=1).map(str.strip).filter(bool)
labels = st.dictionaries(st.sampled_from(SLOTS), st.lists(values, min_size=1, max_size=2).map(tuple))
turns = st.lists(st.builds(Turn, st.text(), st.text(), labels, st.none() | values), min_size=1, max_size=3)


@settings(max_examples=50)
@given(st.dictionaries(st.text(), turns, min_size=1, max_size=3))
def test_corpus_round_trips_through_files(dialogues):
    corpus = Corpus(Schema(SLOTS, empty_values=()), {"dev": [Dialogue(*pair) for pair in dialogues.items()]})
    with tempfile.TemporaryDirectory() as directory:
        write_corpus(corpus, Path(directory))
        assert load_corpus(directory) == corpus


MULTIWOZ = {
    "SNG1": {
        "goal": {"hotel": {"info": {}}},
        "log": [{"text": "hi"}, {"text": "ok", "metadata": {"hotel": {"book": {"day": "x"}, "semi": {"area": "y"}}}}],
    }
}
DOCUMENTS = {
    "train.jsonl": RECORD,
    "dialogues_001.json": SGD,
    "train_dials.json": WOZ,
    "dialogues.json": CONVLAB,
    "data.json": MULTIWOZ,
    "schema.json": {"slots": {"cafe": ["seats", "price", "wifi"]}, "normaliser": "multiwoz"},
}
junk = st.sampled_from([None, True, 0, 1.5, "", "x", "SNG2", [], {}, [[]], [None], {"a": {}}, {"a": [1]}])


@settings(max_examples=400)
@given(st.sampled_from(sorted(DOCUMENTS)), st.data())
def test_mutated_file_raises_only_user_error(name, data):
    root = [copy.deepcopy(DOCUMENTS[name])]
    parent, key = root, 0
    for _ in range(data.draw(st.integers(0, 8))):
        if isinstance(parent[key], dict | list) and parent[key]:
            parent = parent[key]
            key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
    parent[key] = data.draw(junk)
    if parent is not root and data.draw(st.booleans()):
        del parent[key]
    content = bytearray(json.dumps(root[0]).encode())
    if data.draw(st.integers(0, 3)) == 3:
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    with tempfile.TemporaryDirectory() as directory:
        for listing in ("valListFile.txt", "testListFile.txt"):
            Path(directory, listing).touch()
        if name == "schema.json":
            write_lines(Path(directory, "train.jsonl"), RECORD)
        try:
            assert load_text(Path(directory), bytes(content), name).splits
        except UserError as error:
            assert directory in str(error)
