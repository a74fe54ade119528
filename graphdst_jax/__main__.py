import sys

from graphdst_jax.cli import main

sys.exit(main())
