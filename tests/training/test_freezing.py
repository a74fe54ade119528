import jax
import numpy as np

from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.utils.trees import flatten_params
from tests.helpers import CORPUS, TINY, build_random_model, find_feed_forward_products, load_small_config, run_cli


def test_freezing_skips_lower_blocks_and_preserves_other_updates():
    def take_step(*settings):
        config = load_small_config("init_from=any", "train.max_steps=1", "optimiser.clip_norm=null", *settings)
        trainer = Trainer(config, CORPUS, build_random_model(), detect_hardware(jax.devices()[:1]))
        state, [batch] = trainer.create_initial_state(), trainer.iterate_device_batches([0])
        feed_forward = find_feed_forward_products(trainer.trace_step(batch.capacity))
        return flatten_params(trainer.run_step(state, batch)[0].params), len(feed_forward)

    start, (full, all_products), (top, products) = (
        flatten_params(build_random_model().params),
        take_step(),
        take_step("train.trained_blocks=1"),
    )
    assert (all_products, products) == (12, 8)  # two forward and four backward in a block
    for path in start:
        if "bert/embeddings" in path or "layer/0/" in path or "slot_embeddings" in path:
            np.testing.assert_equal(np.asarray(top[path]), start[path])
        elif "key/bias" not in path:  # its gradient is rounding error
            np.testing.assert_allclose(top[path], full[path], atol=1e-4, err_msg=path)
            assert (top[path] != start[path]).any(), path


def test_freezing_requires_init_from(tmp_path):
    assert run_cli("train", *TINY, "train.trained_blocks=1", "--out", tmp_path).assert_user_error("init_from")
