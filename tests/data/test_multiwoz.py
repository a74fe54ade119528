import http.server
import json
import threading
import zipfile

import pytest

from graphdst_jax.data import download, load_corpus
from graphdst_jax.data.normalise import join_numbers, normalise_multiwoz
from graphdst_jax.slots import Slot
from tests.helpers import run_cli


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("St. John's", "st . john s"),
        ("A B&B, cheaper than 12.50?", "a bed and breakfast , cheap -er than 12.50 ?"),
        ("I don’t want hotels (north/south); it's anywhere", "i do not want hotel -s north and south , it s any where"),
        ("a cab and book a hotel", "a cab and book a hotel"),
        ("b and b, or B&Bs", "bed and breakfast , or bed and breakfast -s"),
        ("restaurant two two", "restaurant 2 two"),
        ("a table for two 7 pm", "a table for 2 7 pm"),
        ("'quoted' well-known", "quoted well known"),
    ],
)
def test_normalise_multiwoz_produces_expected_text(raw, expected):
    assert normalise_multiwoz(raw) == expected


def test_only_labels_join_numbers():
    assert join_numbers(normalise_multiwoz("restaurant one seven")) == "restaurant 17"
    assert join_numbers("2 17:15") == "2 17:15"


def test_counts_and_graph_statistics_match_paper(external_data_directory):
    stats = run_cli("data", "stats", external_data_directory / "multiwoz21-rebuilt.zip", "--json").json
    assert {split: stats[split]["turns"] for split in stats} == {"train": 54984, "dev": 7371, "test": 7368}
    assert list(stats["dev"]["graph"].values()) == [5.77, 5.41, 6.72, 1.53, 5.19]
    assert list(stats["test"]["graph"].values()) == [5.83, 5.47, 6.78, 1.52, 5.25]
    assert stats["test"]["left_out"] == {"dialogues with an utterance of over 50 words": 1}


@pytest.mark.parametrize("split", ["dev", "test"])
def test_every_turn_equals_somdst_preprocessing(external_data_directory, split):
    ours, gold = (
        load_corpus(external_data_directory / name).split(split) for name in ("multiwoz21-rebuilt.zip", "gold")
    )
    assert {
        d.id: [(t.state, t.domain, join_numbers(t.system), join_numbers(t.user)) for t in d.turns] for d in ours
    } == {d.id: [(t.state, t.domain, t.system, t.user) for t in d.turns] for d in gold}


def build_exchange(user, **semi):
    metadata = {"hotel": {"book": {"booked": [], "day": "Monda"}, "semi": {"name": "not mentioned", **semi}}}
    return [{"text": user, "metadata": {}}, {"text": "Okay.", "metadata": metadata}]


@pytest.fixture
def release(tmp_path):
    dialogues = {
        "SNG1.json": {"log": build_exchange("Cheap hotels", area="center", parking="don't care")},
        "SNG2.json": {"log": build_exchange("fine", type="guesthouse")},
        "SNG3.json": {"log": build_exchange("café")},
        "SNG4.json": {"log": build_exchange("word " * 51)},
        "SNG5.json": {"log": build_exchange("odd")[:1]},
    }
    with zipfile.ZipFile(tmp_path / "release.zip", "w") as archive:
        archive.writestr("MULTIWOZ2 2/data.json", json.dumps(dialogues))
        archive.writestr("MULTIWOZ2 2/valListFile.json", "SNG2\r\n")
        archive.writestr("MULTIWOZ2 2/testListFile.json", "")
        archive.writestr("__MACOSX/MULTIWOZ2 2/data.json", "junk")
    return tmp_path / "release.zip"


def test_protocol_filters_dialogues_and_corrects_labels(release):
    corpus = load_corpus(release)
    [turn] = corpus.split("train")[0].turns
    assert (turn.system, turn.user, turn.domain) == ("", "cheap hotel -s", "hotel")
    assert {slot.name: value for slot, (value,) in turn.state.items()} == {
        "book day": "monday",
        "area": "centre",
        "parking": "dontcare",
    }
    assert corpus.split("dev")[0].turns[0].state[Slot("hotel", "type")] == ("guest house",)
    assert corpus.left_out["train"] == {
        "dialogues with text that is not ASCII": 1,
        "dialogues with an utterance of over 50 words": 1,
        "dialogues with an odd number of utterances": 1,
    }


@pytest.fixture
def server(release, tmp_path, monkeypatch):
    content = release.read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(served.corrupt_response(content))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.corrupt_response = 0, bytes
        threading.Thread(target=served.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{served.server_port}/release.zip"
        monkeypatch.setitem(
            download.RELEASES, "multiwoz-2.1", download.Release(url, download.compute_git_blob_sha1(content))
        )
        monkeypatch.setenv("GRAPHDST_CACHE", str(tmp_path / "cache"))
        yield served
        served.shutdown()


def test_blob_hash_equals_git_hash():
    assert download.compute_git_blob_sha1(b"") == "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


def test_release_is_downloaded_once(server, release):
    assert load_corpus("multiwoz-2.1") == load_corpus("multiwoz-2.1") == load_corpus(release)
    assert server.requests == 1


@pytest.mark.parametrize("corrupt_response", [lambda content: content[:100], lambda content: content[::-1]])
def test_corrupt_download_is_rejected_and_deleted(server, tmp_path, corrupt_response):
    server.corrupt_response = corrupt_response
    assert run_cli("data", "stats", "multiwoz-2.1").assert_user_error("could not download", "cut short or altered")
    assert not list((tmp_path / "cache" / "downloads").iterdir())
    server.corrupt_response = bytes
    assert run_cli("data", "stats", "multiwoz-2.1").status == 0
