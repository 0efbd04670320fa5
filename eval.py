"""The same as `spnet eval`."""

import sys

from spnet_jax.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
