"""`spnet inspect`"""

from argparse import Namespace

from spnet_jax.cli.opening import open_run
from spnet_jax.data.images import decode_image
from spnet_jax.errors import UserError
from spnet_jax.files import absolute, identity, write_whole
from spnet_jax.tools.feature_maps import draw_feature_maps


def run(arguments: Namespace) -> None:
    image, output = absolute(arguments.image), absolute(arguments.output)
    if identity(image) == identity(output):
        raise UserError(f"{output} is the input image. Choose another --output.")
    rgb = decode_image(image.read_bytes(), image)
    model, _, _ = open_run(arguments.run_dir, arguments.checkpoint)
    write_whole(output, draw_feature_maps(model, rgb, gate=arguments.gate))
    print(f"Wrote {output}")
