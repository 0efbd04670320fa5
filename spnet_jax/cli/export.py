"""`spnet export`"""

from argparse import Namespace

from spnet_jax.cli.opening import open_run
from spnet_jax.errors import UserError
from spnet_jax.files import absolute
from spnet_jax.tools.exporting import export_safetensors, export_stablehlo, require_free


def run(arguments: Namespace) -> None:
    output = absolute(arguments.output)
    if arguments.format == "onnx":
        raise UserError(
            "ONNX is not offered: its JAX converter, jax2onnx, needs an older Orbax than our "
            "checkpoints do. Use --format stablehlo or safetensors."
        )
    require_free(output, arguments.format)
    model, _, info = open_run(arguments.run_dir, arguments.checkpoint)
    if arguments.format == "safetensors":
        export_safetensors(model, info, output)
    else:
        export_stablehlo(model, info, output, arguments.size)
    print(f"Wrote {output}")
