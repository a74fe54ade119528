"""Models by name, from a mock of the hub on loopback."""

import hashlib
import http.server
import re
import threading

import huggingface_hub.constants
import pytest

from graphdst_jax.errors import UserError
from graphdst_jax.weights.folder import load_model
from graphdst_jax.weights.pretrained import load_pretrained
from tests.helpers import FIXTURES, assert_trees_close, run_cli

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name, revision, file = re.fullmatch("/(.*)/resolve/(.*?)/(.*)", self.path).groups()
            server.requested.append(file)
            error, content = None, b""
            if name not in server.repositories:
                error = "RepoNotFound"
            elif revision not in ("main", "v1", COMMIT):
                error = "RevisionNotFound"
            elif (path := server.repositories[name] / file).exists():
                content = path.read_bytes()
            else:
                error = "EntryNotFound"
            self.send_response(404 if error else 200)
            headers = {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
            for header, value in (headers | {"Content-Length": str(len(content))}).items():
                if value:
                    self.send_header(header, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.requested = {}, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        for name, value in (
            settings | {"HF_HUB_OFFLINE": False, "HF_HUB_ETAG_TIMEOUT": 5, "HF_HUB_DISABLE_TELEMETRY": True}
        ).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server
        server.shutdown()


def test_exported_model_loads_by_name_and_again_offline(hub, tiny_run, tmp_path, monkeypatch):
    assert run_cli("export", tiny_run, "--to", "hub", "--out", tmp_path / "export").status == 0
    card = (tmp_path / "export" / "README.md").read_text()
    assert all(text in card for text in ("data: small", "joint_goal_accuracy", "graphdst train", "labels.json"))
    assert not any(
        str(tmp_path.parent) in (tmp_path / "export" / name).read_text() for name in ("README.md", "config.json")
    )
    (tmp_path / "export" / "modeling.py").write_text("raise SystemExit")
    hub.repositories["lab/tracker"] = tmp_path / "export"
    assert_trees_close(load_model("hf://lab/tracker@v1").params, load_model(tiny_run).params, 0)
    assert set(hub.requested) == {"config.json", "tokenizer.json", "labels.json", "model.safetensors"}
    for name, message in [
        ("lab/absent", "no such model"),
        ("lab/tracker@v9", "no revision v9"),
        ("a/b/c", "OWNER/NAME"),
    ]:
        assert run_cli("track", f"hf://{name}").assert_user_error(message)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load_model("hf://lab/tracker@v1").spec == load_model(tiny_run).spec
    assert run_cli("track", "hf://lab/other").assert_user_error("cannot be reached")


def test_encoder_revision_is_resolved_and_loads_offline(hub, monkeypatch):
    hub.repositories["lab/bert"] = FIXTURES / "flax_bert"
    assert load_pretrained("lab/bert@v1").revision == COMMIT
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load_pretrained("lab/bert@v1").revision == COMMIT
    for name, message in [("lab/other", "cannot be reached"), ("./models/bret", "no such directory")]:
        with pytest.raises(UserError, match=message):
            load_pretrained(name)
