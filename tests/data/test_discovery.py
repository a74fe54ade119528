import json
import zipfile

import pytest

from graphdst_jax.data import load_corpus
from tests.data.layouts import build_convlab, build_multiwoz, build_sgd, list_ids, write_dialogues, write_multiwoz
from tests.helpers import run_cli, write_lines

TURNS = [("", "in the north", {"hotel": {"area": "north"}})]
MULTIWOZ = dict.fromkeys(["SNG1.json", "SNG2.json", "MUL3.json"], TURNS)


@pytest.mark.parametrize(
    ("expected", "unread"),
    [
        (
            {"train": ["train.jsonl", "train2.jsonl"], "dev": ["dev.json"], "test": ["test_set.ndjson"]},
            ["data.jsonl", "test_predictions.jsonl", "train_dev.jsonl", "train_old.jsonl"],
        ),
        ({"train": ["Train-00000-of-00002.JSONL", "Train-00001-of-00002.JSONL"], "dev": ["devset.jsonl"]}, []),
        ({"train": ["shop_train.json"], "test": ["shop_test.json"]}, ["shop_train_old.json", "taxi_dev.json"]),
        ({"train": ["woz_train_de.json"], "dev": ["woz_validate_de.json"]}, []),
        ({"train": ["woz_train_en.json"]}, ["woz_test_it.json", "woz_train_it.json"]),
        ({"train": ["train/part-0.jsonl"], "test": ["test/data.jsonl"]}, ["test/predictions.jsonl"]),
        ({"train": ["train/shop.jsonl"], "dev": ["validation/shop.jsonl"]}, []),
        ({"train": ["dialogues.json"]}, ["dev_predictions.json", "test_predictions.json", "test_shop.json"]),
        ({"test": ["inner/test.jsonl"]}, ["test_shop.jsonl"]),
        ({"test": ["test_shop.jsonl"]}, []),
    ],
)
def test_directory_files_are_read_or_named(tmp_path, expected, unread):
    for name in [*unread, *(name for names in expected.values() for name in names)]:
        write_dialogues(tmp_path / name, {name: TURNS})
    corpus = load_corpus(tmp_path)
    assert (list_ids(corpus), list(corpus.unread_files)) == (expected, unread)


def test_unread_and_empty_files_are_logged_and_in_stats(tmp_path):
    write_dialogues(tmp_path / "train.jsonl", {"1": TURNS})
    for name in ("dev.jsonl", "test.csv"):
        (tmp_path / name).touch()
    assert run_cli("data", "stats", tmp_path, "--json").json["train"]["unread_files"] == ["dev.jsonl", "test.csv"]
    assert "not read: dev.jsonl, test.csv" in run_cli("data", "stats", tmp_path).err


def test_two_families_or_formats_are_rejected(tmp_path):
    for name in ("shop_train", "shop_test", "taxi_train", "taxi_test"):
        write_dialogues(tmp_path / "families" / f"{name}.json", {name: TURNS})
    write_dialogues(tmp_path / "formats/train.jsonl", {"1": TURNS})
    write_dialogues(tmp_path / "formats/test.json", {"1": TURNS}, build_convlab)
    for directory in ("families", "formats"):
        assert run_cli("data", "stats", tmp_path / directory).assert_user_error("several corpora")


def test_each_split_may_be_a_zip(tmp_path):
    (tmp_path / "zips").mkdir()
    for name, key in (("train.json", "SNG1"), ("val.json", "SNG2")):
        with zipfile.ZipFile(tmp_path / "zips" / f"{name}.zip", "w") as archive:
            archive.write(write_dialogues(tmp_path / name, {key: TURNS}, build_multiwoz, "mapping"), name)
    corpus = load_corpus(tmp_path / "zips")
    assert (list_ids(corpus), corpus.unread_files) == ({"train": ["SNG1"], "dev": ["SNG2"]}, ())


@pytest.mark.parametrize(
    ("name", "split"), [("test_shop.json", "test"), ("dev/shop.json", "dev"), ("train/test_shop.json", "test")]
)
def test_sgd_file_takes_split_from_name_then_directory(tmp_path, name, split):
    assert list_ids(load_corpus(write_dialogues(tmp_path / name, {"1": TURNS}, build_sgd, "array"))) == {split: ["1"]}


def test_records_name_their_splits_in_an_unsplit_file(tmp_path):
    records = [{"id": split, "split": split, "turns": [{"user": "", "state": {}}]} for split in ("train", "Test", "x")]
    assert list_ids(load_corpus(write_lines(tmp_path / "all.jsonl", *records[:2]))) == {
        "train": ["train"],
        "test": ["Test"],
    }
    assert run_cli("data", "stats", write_lines(tmp_path / "all.jsonl", *records)).assert_user_error("split is 'x'")


@pytest.mark.parametrize("directory", ["corpus", "train"])
@pytest.mark.parametrize("dev", ['["SNG2.json", "SNG9.json"]', "sng2\nsng9", "\ufeffSNG2.JSON,\r\nSNG9.JSON\r\n"])
def test_listed_ids_match_in_any_spelling(tmp_path, directory, dev):
    write_multiwoz(tmp_path / directory, MULTIWOZ, dev, "MUL3")
    (tmp_path / directory / "testListFile.txt").rename(tmp_path / directory / "testListFile")
    corpus = load_corpus(tmp_path / directory)
    assert list_ids(corpus) == {"train": ["SNG1.json"], "dev": ["SNG2.json"], "test": ["MUL3.json"]}
    assert corpus.left_out == {"dev": {"listed ids that the data lacks": 1}}


@pytest.mark.parametrize(
    ("dev", "test", "words"), [("2", "MUL3", "the dev split is empty"), ("SNG2", "sng2", "lists share 1 ids")]
)
def test_unusable_id_lists_are_rejected(tmp_path, dev, test, words):
    assert run_cli("data", "stats", write_multiwoz(tmp_path, MULTIWOZ, dev, test)).assert_user_error(words)


def test_multiwoz_without_id_lists_is_rejected(tmp_path):
    file = write_dialogues(tmp_path / "renamed.json", MULTIWOZ, build_multiwoz, "mapping")
    assert run_cli("data", "stats", file).assert_user_error("valListFile")


def test_id_lists_do_not_split_an_unrelated_file(tmp_path):
    write_multiwoz(tmp_path, MULTIWOZ, "SNG2", "MUL3")
    assert list_ids(load_corpus(write_dialogues(tmp_path / "mine.jsonl", {"1": TURNS}))) == {"train": ["1"]}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("test.csv", b"id,user\n1,caf\xe9\n", ["CSV", "SGD"]),
        ("test.json", b"// a, b\n[]", ["does not start as JSON"]),
        ("test.json", b'{"messages": [{"role": "user"}]}', ["turn 1 has no `content`"]),
        ("test.parquet", b"PAR1\x15\x04\xff", ["Parquet", "SGD"]),
        ("test.json", json.dumps([{"guid": 1, "dialogue": [{"role": "user"}]}]).encode(), ["known layout", "SGD"]),
        ("test.json", json.dumps({"1": {"messages": [{"role": "usr"}]}}).encode(), ["known layout", "SGD"]),
        ("test.json", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", ["git lfs pull"]),
        ("data.zip", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", ["git lfs pull"]),
    ],
)
def test_unsupported_file_error_names_its_type(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    result = run_cli("data", "stats", tmp_path / name)
    assert result.assert_user_error(name, *words) and "broken JSON" not in result.err
