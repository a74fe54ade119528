"""The command line, paused at PAUSE_POINT until stdin has a line or is closed, so that no test races the run."""

import os
import sys

from graphdst_jax.cli import main
from graphdst_jax.training.loop import TrainingLoop

KIND, STEP = os.environ["PAUSE_POINT"].split(":")
run_loop = TrainingLoop.run_steps


def wait_for_stdin():
    print("paused", flush=True)
    sys.stdin.readline()


def pause_before_commit(event, arguments):
    """Orbax commits a checkpoint by renaming its temporary directory to the step."""
    if event == "os.rename" and str(arguments[1]).endswith(f"checkpoints/{STEP}"):
        wait_for_stdin()


def run_with_pause(loop, is_stop_requested):
    def pause_at_step():
        if loop.progress.step == int(STEP):
            loop.checkpoints.wait_for_save()
            wait_for_stdin()
        return is_stop_requested()

    return run_loop(loop, pause_at_step)


if __name__ == "__main__":
    if KIND == "save":
        sys.addaudithook(pause_before_commit)
    else:
        TrainingLoop.run_steps = run_with_pause
    sys.exit(main())
