"""`spnet import`"""

from argparse import Namespace

from flax import nnx

from spnet_jax.checkpoints import Checkpoints
from spnet_jax.config import load_config
from spnet_jax.data.sources import classes_of
from spnet_jax.errors import UserError
from spnet_jax.runs import build_model
from spnet_jax.snapshot import Info, Snapshot
from spnet_jax.torch_weights import load_torch_weights
from spnet_jax.training.recorder import write_config
from spnet_jax.weights import host_weights_of


def run(arguments: Namespace) -> None:
    config = load_config(arguments.config, *arguments.overrides, f"run_dir={arguments.output}")
    checkpoints = Checkpoints(config.run_dir)
    if checkpoints.steps():
        raise UserError(f"{config.run_dir} already holds a run. Choose another --output.")
    classes, colors = classes_of(config.data)
    model = nnx.eval_shape(lambda: build_model(config, len(classes)))
    load_torch_weights(model, arguments.weights)
    write_config(config)
    checkpoints.save(Snapshot(Info(step=0, config=config, classes=classes, colors=colors), host_weights_of(model)))
    print(f"Wrote {config.run_dir}")
