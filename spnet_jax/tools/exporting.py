"""Writing a model for use elsewhere."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from spnet_jax.errors import UserError
from spnet_jax.files import write_whole
from spnet_jax.models.dpn import DPN, takes_clips
from spnet_jax.runs import EXPORT_INFO, EXPORT_WEIGHTS
from spnet_jax.snapshot import Info
from spnet_jax.weights import host_weights_of


def require_free(path: epath.Path, kind: str) -> None:
    """Raises if an export of this kind would overwrite something of the user's."""
    if path.exists() and not (kind == "safetensors" and path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another --output, or delete it.")
    if kind == "stablehlo" and _beside(path).exists() and b'"format_version"' not in _beside(path).read_bytes():
        raise UserError(
            f"{_beside(path)} is not an export's config, and would be overwritten. Choose another --output."
        )


def export_safetensors(model: Any, info: Info, folder: epath.Path) -> None:
    weights = {name: np.asarray(array, order="C") for name, array in host_weights_of(model).items()}
    _describe(info, folder / EXPORT_INFO)
    write_whole(folder / EXPORT_WEIGHTS, safetensors.numpy.save(weights))


def export_stablehlo(model: Any, info: Info, path: epath.Path, size: Sequence[int] | None = None) -> None:
    """A serialised `jax.export.Exported` of `model(images)`, with the config beside it."""
    if size is None and isinstance(model, DPN):  # the triple penalty's tiles depend on the size
        size = (info.config.eval.window or info.config.train.crop_size,) * 2
    batch, *sides = jax.export.symbolic_shape("batch, height, width")
    sides = list(size or sides)
    shapes = [(batch, 3, *sides, 3), (batch, 3, 2, *sides, 2)] if takes_clips(model) else [(batch, *sides, 3)]
    inputs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    exported = jax.export.export(jax.jit(model.__call__), platforms=("cpu", "cuda", "tpu"))(*inputs)
    _describe(info, _beside(path))
    write_whole(path, bytes(exported.serialize()))


def _beside(path: epath.Path) -> epath.Path:
    return path.with_name(path.name + ".json")


def _describe(info: Info, path: epath.Path) -> None:
    write_whole(path, info.model_dump_json(indent=1, exclude={"checksums", "data_fingerprint"}).encode())
