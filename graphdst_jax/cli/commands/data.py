"""`data stats` and `data convert`."""

from argparse import Namespace

from graphdst_jax.cli.output import print_json, print_table
from graphdst_jax.data import load_corpus, write_corpus
from graphdst_jax.data.stats import compute_corpus_stats, list_reported_splits, log_exclusions
from graphdst_jax.utils.flattening import flatten_record
from graphdst_jax.utils.storage import require_empty_directory


def run_stats(arguments: Namespace) -> None:
    """Print the statistics of each split."""
    corpus = load_corpus(arguments.data, protocol=arguments.protocol)
    by_split = compute_corpus_stats(corpus)
    if arguments.json:
        return print_json(by_split)
    log_exclusions(corpus, [])
    columns = [flatten_record(split) for split in by_split.values()]
    # The log has those of the whole corpus, which are not numbers.
    keys = dict.fromkeys(
        key for column in columns for key, value in column.items() if not isinstance(value, str | list)
    )
    groups = list(next(iter(by_split.values())))
    ordered = sorted(keys, key=lambda key: groups.index(key.partition(".")[0]))
    rows = [[_format_key(key), *("-" if c.get(key) is None else f"{c[key]:,}" for c in columns)] for key in ordered]
    return print_table([["", *by_split], *rows])


def _format_key(key: str) -> str:
    group, dot, name = key.partition(".")
    return group.replace("_", " ") + (f": {name.replace('_', ' ') if group == 'graph' else name}" if dot else "")


def run_convert(arguments: Namespace) -> None:
    """Write the corpus in the native format."""
    require_empty_directory(arguments.out)
    corpus = load_corpus(arguments.data, protocol=arguments.protocol)
    log_exclusions(corpus, list_reported_splits(corpus))
    write_corpus(corpus, arguments.out)
    print(arguments.out)
