"""`spnet train`"""

from argparse import Namespace

from spnet_jax.config import load_config
from spnet_jax.training.launch import train


def run(arguments: Namespace) -> None:
    train(load_config(arguments.config, *arguments.overrides))
