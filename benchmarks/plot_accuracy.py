"""python -m benchmarks.plot_accuracy LABEL=RUN... --out FILE"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from graphdst_jax.run_layout import read_log


def plot_dev_accuracy(runs: dict[str, Path]) -> Figure:
    """Each run's dev evaluations against its own clock, with their 95% intervals."""
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, directory in runs.items():
        records = [record for record in read_log(directory) if record["kind"] == "dev"]
        minutes = [record["seconds"] / 60 for record in records]
        (line,) = axes.plot(minutes, [100 * record["joint_goal_accuracy"] for record in records], "o-", label=label)
        lows, highs = ([100 * record["joint_goal_accuracy_interval"][end] for record in records] for end in (0, 1))
        axes.vlines(minutes, lows, highs, color=line.get_color(), alpha=0.5)
    axes.set(xlabel="minutes of training", ylabel="joint goal accuracy on dev, %", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot_accuracy", description=plot_dev_accuracy.__doc__)
    parser.add_argument("runs", nargs="+", metavar="LABEL=RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")
    arguments = parser.parse_args()
    runs = {label or run: Path(run) for label, _, run in (named.rpartition("=") for named in arguments.runs)}
    for directory in runs.values():
        if not any(record["kind"] == "dev" for record in read_log(directory)):
            parser.error(f"{directory} is not a run that has been evaluated on dev")
    plot_dev_accuracy(runs).savefig(arguments.out, dpi=110)


if __name__ == "__main__":
    main()
