"""`spnet predict`"""

from argparse import Namespace

from spnet_jax.cli.opening import open_run
from spnet_jax.errors import UserError
from spnet_jax.files import absolute
from spnet_jax.tools.predict_files import predict_files


def run(arguments: Namespace) -> None:
    overrides = [word for word in arguments.overrides if "=" in word and not absolute(word).exists()]
    inputs = [word for word in arguments.overrides if word not in overrides]
    model, _, _ = open_run(arguments.run_dir, arguments.checkpoint, overrides)
    written, faults = predict_files(
        model, inputs, arguments.output, overlays=arguments.overlay, cityscapes_ids=arguments.cityscapes_ids
    )
    print(f"Wrote {written} prediction(s) in {arguments.output}")
    if faults:
        raise UserError("\n".join([f"{len(faults)} input(s) were left out.", *faults]))
