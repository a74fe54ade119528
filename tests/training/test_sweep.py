import itertools
import json
import shutil

import pytest

from graphdst_jax.config import load_config
from graphdst_jax.training.sweep import _reset_graphs, _select_matching_seeds, _summarise_variants
from graphdst_jax.variants import Variant, load_variants
from tests.helpers import TINY, read_directory, run_cli, write_lines


def test_sweep_resumes_adds_seeds_and_matches_compare(tiny_run, small_corpus, tmp_path):
    parent = shutil.copytree(tiny_run / "model", tmp_path / "parent")
    no_dev = shutil.copytree(small_corpus, tmp_path / "data", ignore=shutil.ignore_patterns("dev*"))
    file, out = tmp_path / "variants.yaml", tmp_path / "sweep"
    file.write_text("as it is:\nno-graph: {model.graph.enabled: false, seeds: 1}")
    settings = f"init_from={parent}", "train={trained_blocks: 1, max_steps: 4, evaluations: 1}"
    command = "sweep", file, *TINY, *settings, "--data", no_dev, "--out", out, "--test"
    assert "no-graph" in run_cli(*command, "--seeds", 1).out
    assert json.loads((out / "as it is/seed-0/run.json").read_text())["config"]["train"]["reset_graph"] is True
    before = read_directory(out)
    rows = run_cli(*command, "--seeds", 2, "--json").json
    assert before.items() < read_directory(out).items()
    assert [(row["variant"], row["split"], len(row["by_seed"])) for row in rows] == [
        (name, split, seeds) for split in ("dev", "test") for name, seeds in [("as it is", 2), ("no-graph", 1)]
    ]
    assert read_directory(out / "as it is/seed-0/model") != read_directory(out / "as it is/seed-1/model")
    for first, row in zip(rows[::2], rows[1::2], strict=True):
        sides = out / "as it is" / "seed-0", out / "no-graph"
        compared = run_cli("compare", *sides, "--split", row["split"], "--json").json
        assert [row["accuracy"], row["difference_interval"]] == [compared["b"], compared["interval"]]
        assert row["difference"] == row["accuracy"] - first["by_seed"][0]
    against = run_cli(*command, "--seeds", 2).out.splitlines()[2].split()[6]
    assert against == f"{100 * rows[0]['by_seed'][0]:.2f}"
    run = out / "no-graph" / "seed-0"
    assert run_cli("compare", run, run, "--json").json["a"] == rows[3]["accuracy"]  # its one evaluation directory
    assert run_cli("eval", run, "--data", no_dev, "--precision", "float32", "--out", run / "test").status == 0
    assert json.loads((run / "test" / "metrics.json").read_text())["model"]["name"] == "no-graph/seed-0"
    for visible_file in (run / "test").glob("[!.]*"):
        visible_file.unlink()
    assert run_cli("eval", run, "--data", no_dev, "--oracle", "state", "--out", run / "test").status == 0
    assert run_cli(*command).assert_user_error("not this sweep's evaluation")
    shutil.rmtree(run / "test")
    (run / "result.json").rename(tmp_path / "result.json")
    assert run_cli("compare", run, run, "--split", "dev").assert_user_error("has not finished")
    file.write_text("new:\nno-graph: {model.dropout: 0.3}")
    assert run_cli(*command).assert_user_error("variant no-graph", "model.dropout") and not (out / "new").exists()
    file.write_text("as it is:")
    shutil.copy(out / "as it is/seed-0/model/model.safetensors", parent)
    assert run_cli(*command).assert_user_error("parent has changed")


@pytest.mark.parametrize(
    ("variants", "words"),
    [
        ("../up:", "names a directory"),
        ("a:\nA:", "same name"),
        ("a: {seeds: 0}", "variant a"),
        ("a: {model.grph.layers: 2}", "did you mean"),
        ("a: {data: other}", "one corpus"),
        ("a:\nb: {model.graph.blocks: 3}", "variant b"),
        ("a:\nb: {init_from: nowhere}", "variant b"),
        ("a: 3", "variant a"),
        ("{}", "no variants"),
        ("a: {grid: {model.graph.layers: 2}}", "must be a list"),
        ("grid: {model.graph.layers: 2}", "must be a list"),
        ("a: {grid: [1]}", "must map settings"),
        ("grid: {model.graph.layers: []}", "at least one"),
        ("grid: {model.graph.layers: [1, 1]}", "same name"),
        ("grid: {data: [a, b]}", "one corpus"),
        ("grid: {model.graph.layers: [1, 2]}\na: {model: {graph.layers: 3}}", "both set and varied"),
        ("grid: {seed: [1]}\na: {grid: {seed: [2]}}", "both its grid"),
        (f"grid: {{seed: {list(range(40))}, train.batch_size: {list(range(40))}}}", "1600 combinations"),
    ],
)
def test_invalid_variants_are_rejected_before_training(small_corpus, tmp_path, variants, words):
    (tmp_path / "v.yaml").write_text(variants)
    assert run_cli(
        "sweep", tmp_path / "v.yaml", *TINY, "--data", small_corpus, "--out", tmp_path / "out"
    ).assert_user_error(words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("seeds", "expected"), [("b", [2]), ("abc", [1, 2, 3]), ("cd", [1, 2, 3])])
def test_baseline_is_restricted_to_matching_seeds(seeds, expected):
    assert [*_select_matching_seeds({"a": 1, "b": 2, "c": 3}, seeds).values()] == expected


def test_variant_summary_has_known_accuracies_and_difference(tmp_path):
    runs = {"first": [tmp_path / "first" / "seed-0"], "second": [tmp_path / "second" / "seed-0"]}
    for [run], correct_count in zip(runs.values(), (1, 3), strict=True):
        counts = {"joint": [correct_count, 4], "domains": {}, "gold": "", "transfer": [correct_count, 8]}
        write_lines(run / "run.json", {})
        write_lines(run / "result.json", {})
        write_lines(run / "best-dev" / "tallies.json", {"d": counts})
    first, second = _summarise_variants(runs, "dev")
    assert (first.transfer_by_seed, second.transfer_accuracy) == ([0.125], 0.375)
    assert (second.transfer_difference, second.transfer_difference_interval) == (0.25, [0.25, 0.25])
    assert (first.accuracy, second.accuracy, second.difference, second.difference_interval) == (
        0.25,
        0.75,
        0.5,
        [0.5, 0.5],
    )


def test_table_8_variants_equal_shipped_configs():
    variants = {variant.name: variant.config for variant in load_variants("table8", "paper")}
    assert variants["graph"] == load_config("paper") and len(set(variants.values())) == 6
    for name in ("no-graph", "two-layers", "two-blocks", "slot-query"):
        assert variants[name] == load_config(f"paper-{name}")


def load_variants_from_text(directory, text):
    (directory / "variants.yaml").write_text(text)
    return {variant.name: variant for variant in load_variants(str(directory / "variants.yaml"), "demo")}


def test_grids_expand_to_every_combination(tmp_path):
    variants = load_variants_from_text(
        tmp_path,
        """
        grid: {optimiser: {graph.rate: [0.001, 0.01]}}
        plain: {model.graph.enabled: false, seeds: 1}
        deep: {grid: {model.graph.layers: [2, 3], optimiser.heads.rate: [0.5]}}
        """,
    )
    expected = {
        f"plain+rate={rate}": (load_config("demo", ["model.graph.enabled=false", f"optimiser.graph.rate={rate}"]), 1)
        for rate in (0.001, 0.01)
    }
    for layers, rate in itertools.product((2, 3), (0.001, 0.01)):
        rates = ["optimiser.heads.rate=0.5", f"optimiser.graph.rate={rate}"]
        config = load_config("demo", [f"model.graph.layers={layers}", *rates])
        expected["+".join([f"deep+layers={layers}", *rates])] = config, 3
    assert [(name, variant[1:]) for name, variant in variants.items()] == list(expected.items())
    alone = load_variants_from_text(tmp_path, "grid: {model.graph.enabled: [false, true], encoder: [a/b]}")
    assert list(alone) == ["enabled=false+encoder=a_b", "enabled=true+encoder=a_b"]


def test_variant_names_are_kept_as_typed(tmp_path):
    names = ["on", "off", "0", "0.10", "0.1", "null", "2024-01-01"]
    text = "\n".join(f"{name}: {{seed: {seed}}}" for seed, name in enumerate(names))
    variants = load_variants_from_text(tmp_path, text)
    assert [(name, variant.config.seed) for name, variant in variants.items()] == list(
        zip(names, range(7), strict=True)
    )


@pytest.mark.parametrize(("stored_settings", "expected"), [({"reset_graph": True}, True), ({}, None)])
def test_graphs_are_reset_unless_stored_runs_lack_the_setting(tmp_path, stored_settings, expected):
    write_lines(tmp_path / "run.json", {"config": {"init_from": "parent", "train": stored_settings}})
    overrides = [["init_from=parent"], ["init_from=parent", "train.reset_graph=false"], []]
    variants = _reset_graphs([Variant("v", load_config("demo", own)) for own in overrides], [tmp_path])
    assert [variant.config.train.reset_graph for variant in variants] == [expected, False, None]


def test_topology_sweep_varies_only_the_graph():
    rich = [f"model.graph.{text}" for text in ("slot_nodes=all", "same_name_edges=true", "same_value_edges=true")]
    expected = {"no-graph": ["model.graph.enabled=false"], "graph": [], "rich": rich}
    variants = {variant.name: variant.config for variant in load_variants("topology", "cpu")}
    assert variants == {name: load_config("cpu", overrides) for name, overrides in expected.items()}


def test_grid_varies_edge_lists_and_layer_arguments(tmp_path):
    variants = load_variants_from_text(
        tmp_path,
        """
        a:
          model.graph.layer: rgat
          grid:
            model.graph.layer_args.head_count: [2]
            model.graph.edges.feeds: [[[hotel/name, taxi/departure]], [[hotel/name, taxi/destination]]]
        """,
    )
    overrides = ["model.graph={layer: rgat, layer_args.head_count: 2, edges.feeds: [[hotel/name, taxi/destination]]}"]
    assert list(variants) == ["a+head_count=2+feeds=0", "a+head_count=2+feeds=1"]
    assert variants["a+head_count=2+feeds=1"].config == load_config("demo", overrides)
