from graphdst_jax.training.initialisation import build_initial_model
from graphdst_jax.weights.model_files import save_model
from tests.helpers import CORPUS, assert_trees_close, build_random_model, load_small_config


def test_fine_tuning_aligns_graph_blocks_and_deduplicates_labels(tmp_path):
    one, two = (build_random_model(f"model.graph.blocks={blocks}") for blocks in (1, 2))
    for name, parent, blocks, ours, theirs in [("up", one, 2, 1, 0), ("down", two, 1, 0, 1)]:
        save_model(parent, tmp_path / name)
        child = build_initial_model(
            load_small_config(f"init_from={tmp_path / name}", f"model.graph.blocks={blocks}"), CORPUS
        )
        assert_trees_close(child.params["graph"][f"block_{ours}"], parent.params["graph"][f"block_{theirs}"], 0)
        assert child.labels == parent.labels


def test_fine_tuning_names_exactly_the_parameters_that_it_drops(tmp_path, caplog):
    save_model(build_random_model("model.graph.layer=rgcn"), tmp_path / "parent")
    settings = f"init_from={tmp_path / 'parent'}", "model.graph.layer=rgcn"
    build_initial_model(load_small_config(*settings), CORPUS)
    assert "not carried over" not in caplog.text
    build_initial_model(load_small_config(*settings, "model.graph.layer_args.basis_count=2"), CORPUS)
    [message] = [message for message in caplog.messages if "not carried over" in message]
    assert set(message.partition(": ")[2].split(", ")) == {
        "graph/block_0/rgcn_0/bases/kernel",
        "graph/block_0/rgcn_0/coefficients/embedding",
    }
