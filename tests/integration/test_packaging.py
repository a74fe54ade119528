import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest

from tests.helpers import FIXTURES, ROOT, wait_for_exit

SHORT = "--config", "demo", "--set", "train.max_steps=5"


def get_environment():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run_command(*command, cwd, **environment):
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=get_environment() | environment, text=True)


@contextlib.contextmanager
def start_server(*command, cwd):
    """Yield the process of a `serve` command, once it is warm, and its URL."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, command), "--port", "0"], cwd=cwd, env=get_environment(), **pipes) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("ready at"))
            yield process, httpx.URL(line.split()[-1])
        finally:
            process.kill()


def wait_until_refused(address):
    for _ in range(3000):
        try:
            socket.create_connection(address).close()
        except ConnectionError:
            return
        time.sleep(0.02)
    pytest.fail("the server still accepts connections")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory, cwd=ROOT)
    return next(directory.glob("*.whl"))


def test_wheel_contains_configs_and_templates(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    code = "from graphdst_jax import config; config.load_config('fast'); print(config.CONFIG_DIRECTORY)"
    assert run_command(sys.executable, "-c", code, cwd=tmp_path).strip() == str(tmp_path / "graphdst_jax" / "configs")
    assert (tmp_path / "graphdst_jax" / "configs" / "sweeps" / "table8.yaml").exists()
    assert (tmp_path / "graphdst_jax" / "evaluation" / "templates" / "report.js").exists()


def test_wheel_serves_on_loopback_and_finishes_accepted_request_on_sigterm(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    command = sys.executable, "-m", "graphdst_jax", "serve", FIXTURES / "format_1" / "run", "--precision", "float32"
    with start_server(*command, cwd=tmp_path) as (process, url), httpx.Client(base_url=url, trust_env=False) as client:
        assert url.host == "127.0.0.1"
        assert {client.get(path).status_code for path in ("/health", "/", "/page.js", "/page.css")} == {200}
        assert client.post("/v1/track?user=Cheap", json={"user": "Cheap", "Cheap": 1}).status_code == 400

        body = b'{"user": "a Cheap hotel"}'
        with socket.create_connection((url.host, url.port), timeout=60) as connection:
            headers = f"Host: {url.host}\r\nContent-Length: {len(body)}\r\nExpect: 100-continue"
            connection.sendall(f"POST /v1/track HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            assert connection.recv(1024).startswith(b"HTTP/1.1 100")  # the request is accepted
            process.send_signal(signal.SIGTERM)
            wait_until_refused((url.host, url.port))
            connection.sendall(body)
            reply = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
        assert json.loads(reply)["state"] == {"hotel": {"price": "Cheap"}}
        result = wait_for_exit(process)
    assert result.status == 0 and "Cheap" not in result.out + result.err


@pytest.mark.parametrize("script", ["train", "eval"])
def test_scripts_delegate_to_commands(script):
    assert run_command(sys.executable, f"{script}.py", "--help", cwd=ROOT).startswith(f"usage: graphdst {script}")


@pytest.mark.slow
def test_each_installation_method_trains_and_evaluates_offline(wheel, tmp_path):
    run_command(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    tools = tmp_path / "venv" / "bin"

    def train_and_evaluate_demo(name, train, evaluate, cwd):
        offline = {"HF_HUB_OFFLINE": "1", "GRAPHDST_CACHE": str(tmp_path / "cache")}
        run_command(*train, *SHORT, "--out", tmp_path / name, cwd=cwd, **offline)
        printed = run_command(
            *evaluate, tmp_path / name, "--data", "demo", "--out", tmp_path / name / "test", cwd=cwd, **offline
        )
        assert json.loads(printed)["dialogues"] == 200

    run_command("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    run_command(tools / "pip", "install", "--quiet", "-r", "requirements.txt", cwd=tmp_path / "clone")
    train_and_evaluate_demo(
        "scripts", [tools / "python", "train.py"], [tools / "python", "eval.py"], tmp_path / "clone"
    )
    for name, source in {"wheel": f"{wheel}[serve]", "git": f"graphdst-jax[serve] @ git+{ROOT.as_uri()}"}.items():
        run_command(tools / "pip", "install", "--quiet", source, cwd=tmp_path)
        train_and_evaluate_demo(name, [tools / "graphdst", "train"], [tools / "graphdst", "eval"], tmp_path)
        with start_server(tools / "graphdst", "serve", tmp_path / name, cwd=tmp_path) as (_, url):
            assert "state" in httpx.post(url.join("/v1/track"), json={"user": "a hotel"}, trust_env=False).json()
        run_command(tools / "pip", "uninstall", "--quiet", "--yes", "graphdst-jax", cwd=tmp_path)
