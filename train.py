"""The same as `graphdst train`."""

import sys

from graphdst_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
