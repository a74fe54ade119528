import os
import shutil
import tempfile
from pathlib import Path

# Before JAX is imported. Subprocesses inherit the cache, so that each program is compiled once.
os.environ.setdefault("GRAPHDST_CACHE", tempfile.mkdtemp(prefix="graphdst-tests-"))
# The tests' models are so small that LLVM's optimisations take far longer than they save.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import pytest
from hypothesis import settings

from graphdst_jax.data import write_corpus
from graphdst_jax.data.demo import generate_demo_corpus
from graphdst_jax.runtime.compilation import use_compilation_cache
from tests.helpers import TINY, run_cli, start_cli_process, wait_for_exit
from tests.shape_checking import install_shape_checks

install_shape_checks()
use_compilation_cache()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # some releases of xdist read the groups in this same hook
def pytest_collection_modifyitems(items):
    """Each worker builds its own fixtures, so keep together the tests that share them: the demo trains for minutes."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("demo" if "demo_run" in item.fixturenames else item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("accelerator") and jax.default_backend() == "cpu":
        pytest.skip("needs a GPU or TPU")


@pytest.fixture(scope="session")
def external_data_directory():
    if not os.environ.get("GRAPHDST_TEST_DATA"):
        pytest.skip("GRAPHDST_TEST_DATA does not name the directory of outside test data")
    return Path(os.environ["GRAPHDST_TEST_DATA"])


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # a GPU host runs other tests without it

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium or google-chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def small_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus") / "small"
    write_corpus(generate_demo_corpus(sizes={"train": 40, "dev": 4, "test": 6}), directory)
    return directory


@pytest.fixture(scope="session")
def tiny_run(small_corpus, tmp_path_factory):
    """A finished, undisturbed run with every source of randomness on. Tests copy it before changing it."""
    run = tmp_path_factory.mktemp("tiny") / "run"
    assert run_cli("train", *TINY, "--data", small_corpus, "--out", run).status == 0
    return run


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("demo") / "run"
    process = start_cli_process("train", "--config", "demo", "--out", run, env=os.environ | {"XLA_FLAGS": ""})
    assert wait_for_exit(process).status == 0
    return run
