import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from graphdst_jax.reference import model as reference
from tests.helpers import ROOT, read_lines, run_cli

WITHOUT_JAX = """
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "optax", "jraph", "orbax"]))
from graphdst_jax.cli import main
import graphdst_jax.cli.commands.serve, graphdst_jax.convlab
sys.exit(main(sys.argv[1:]))
"""


def test_export_tracks_without_jax_and_loads_as_auto_model(demo_run, small_corpus, tmp_path):
    export, data = tmp_path / "export", small_corpus / "train.jsonl"
    assert run_cli("export", demo_run, "--to", "torch", "--out", export).status == 0
    assert run_cli("eval", demo_run, "--data", data, "--precision", "float32", "--out", tmp_path / "jax").status == 0
    command = sys.executable, "-c", WITHOUT_JAX, "eval", export, "--data", data, "--out", tmp_path / "torch"
    subprocess.run(command, cwd=ROOT, check=True)
    actual, expected = (
        [[t["state"] for t in d["turns"]] for d in read_lines(tmp_path / name)]
        for name in ("torch/predictions.jsonl", "jax/predictions.jsonl")
    )
    assert actual == expected

    from transformers import AutoModel

    ids = torch.tensor([[5, 20, 30, 6]])
    with torch.no_grad():
        outputs = [
            encoder(ids).last_hidden_state
            for encoder in (AutoModel.from_pretrained(export), reference.load(export).bert)
        ]
    np.testing.assert_allclose(*outputs, atol=1e-6)
