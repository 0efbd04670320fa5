"""The same as `spnet train`."""

import sys

from spnet_jax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
