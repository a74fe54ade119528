import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import graphdst_jax.cli.commands.train, graphdst_jax.cli.commands.score", {"jax", "torch"}),
        ("import graphdst_jax.training.run, graphdst_jax.cli.commands.evaluate", {"torch", "transformers"}),
    ],
)
def test_commands_import_frameworks_lazily(code, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}, sys; print(*sys.modules)"], cwd=ROOT, text=True)
    assert not absent & set(loaded.split())
