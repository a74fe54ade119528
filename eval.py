"""The same as `graphdst eval`."""

import sys

from graphdst_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
