"""Loading PyTorch weights. This is the only place that knows their names and layouts."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from flax import nnx

from spnet_jax.errors import UserError
from spnet_jax.weights import Weights, assign, require_match, variables_of

Source = str | os.PathLike[str] | Weights

_MPM_LAYERS = {
    "short_range.reduce": "conv1_1",
    "long_range.reduce": "conv1_2",
    "short_range.map_conv": "conv2_0",
    "short_range.fine_conv": "conv2_1",
    "short_range.coarse_conv": "conv2_2",
    "long_range.column_conv": "conv2_3",
    "long_range.row_conv": "conv2_4",
    "short_range.blend": "conv2_5",
    "long_range.blend": "conv2_6",
}
_VGG_GROUPS = (0, 5, 10, 17, 24)  # where each group starts in `features`
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}

# Our names to theirs, applied in order. `conv` and `norm` end up as 0 and 1 of a Sequential.
_RENAMES: list[tuple[str, Any]] = [
    (r"^backbone\.", "pretrained."),
    (r"stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}"),
    (r"^layers\.([0-4])\.convs\.(\d)", lambda m: f"features.{_VGG_GROUPS[int(m[1])] + 2 * int(m[2])}"),
    (r"^layers\.5\.convs\.(\d)", lambda m: f"pre_logits.fc{int(m[1]) + 1}"),
    (r"gate\.row_conv", "spm.convs.0"),
    (r"gate\.column_conv", "spm.convs.1"),
    (r"gate\.to_gate", "spm.conv3"),
    (r"convs\.(\d)\.conv", lambda m: f"conv{int(m[1]) + 1}"),
    (r"convs\.(\d)\.norm", lambda m: f"bn{int(m[1]) + 1}"),
    (r"shortcut", "downsample"),
    (r"stem\.2\.norm", "bn1"),
    (r"stem\.(\d)\.(conv|norm)", lambda m: f"conv1.{3 * int(m[1]) + (m[2] == 'norm')}"),
    (r"^head\.reduce", "head.trans_layer"),
    (r"mpms\.layers\.(\d+)", lambda m: f"strip_pool{int(m[1]) + 1}"),
    (r"branches\.(\w+\.\w+)", lambda m: _MPM_LAYERS[m[1]]),
    (r"\.fuse", ".conv3"),
    (r"^head\.scorer", "head.score_layer"),
    (r"^aux_head", "auxlayer.conv5"),
    (r"\.hidden", ""),
    (r"\.classifier", ".4"),
    (r"\.conv\.", ".0."),
    (r"\.norm\.", ".1."),
    (r"\w+$", lambda m: _LEAVES.get(m[0], m[0])),
]


def load_torch_weights(model: nnx.Module, source: Source) -> None:
    """Loads a checkpoint of the authors' SPNet, given as a file or as a mapping. Strict."""
    _load(variables_of(model), _read(source), source)


def load_imagenet_weights(backbone: nnx.Module, source: Source) -> None:
    """Loads a ResNet or a VGG16. Strict, but for our gates and their classifier."""
    tensors = _read(source)
    for old, new in (("classifier.0", "pre_logits.fc1"), ("classifier.3", "pre_logits.fc2")):
        if f"{old}.weight" in tensors:  # torchvision keeps fc6 and fc7 as matrices
            matrix = tensors.pop(f"{old}.weight")
            size = 7 if new.endswith("1") else 1
            tensors[f"{new}.weight"] = matrix.reshape(len(matrix), -1, size, size)
            tensors |= {f"{new}.bias": tensors.pop(name) for name in [f"{old}.bias"] if name in tensors}
    dropped = ("fc.", "head.fc.", "classifier.6.")
    _load(
        {name: v for name, v in variables_of(backbone).items() if ".gate." not in name},
        {name: tensor for name, tensor in tensors.items() if not name.startswith(dropped)},
        source,
    )


def _load(variables: Mapping[str, nnx.Variable[Any]], tensors: Weights, source: Source) -> None:
    deep_stem = any("stem.2." in name for name in variables)
    theirs = {name: _torch_name(name, deep_stem) for name in variables}
    shapes = {
        theirs[name]: tuple(v.shape[i] for i in (3, 2, 0, 1)) if len(v.shape) == 4 else v.shape
        for name, v in variables.items()
    }
    label = "the mapping" if isinstance(source, Mapping) else source
    require_match(shapes, tensors, label, "Check the model's name, stem (deep or plain) and classes.")
    ours = {name: tensors[theirs[name]] for name in variables}
    # OIHW → HWIO
    assign(variables, {n: t.transpose(2, 3, 1, 0) if t.ndim == 4 else t for n, t in ours.items()}, label)


def _torch_name(name: str, deep_stem: bool) -> str:
    if not deep_stem:
        name = name.replace("stem.0", "convs.0")
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _read(source: Source) -> dict[str, np.ndarray]:
    tensors = source if isinstance(source, Mapping) else _read_file(_locate(os.fspath(source)))
    return {
        name.removeprefix("module."): np.asarray(t.detach().cpu().float() if hasattr(t, "detach") else t)
        for name, t in tensors.get("state_dict", tensors).items()
        if not name.endswith("num_batches_tracked")
    }


def _locate(source: str) -> epath.Path:
    path = epath.Path(source).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or path.suffix in (".pth", ".pt", ".safetensors"):
        raise UserError(f"There is no weights file {source}. Give a file, or a hub name such as timm/resnet18.tv_in1k.")
    import huggingface_hub

    try:
        return epath.Path(huggingface_hub.hf_hub_download(source, "model.safetensors"))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not download {source} from the Hugging Face Hub ({type(error).__name__}). "
            "Check the name and the connection, or give model.pretrained the path of a file."
        ) from error


def _read_file(path: epath.Path) -> Weights:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.numpy.load(path.read_bytes())
        import torch

        with path.open("rb") as file:
            tensors = torch.load(file, map_location="cpu", weights_only=True)
        return dict(tensors)
    except ImportError as error:
        raise UserError(
            f"Reading {path} needs PyTorch: install the `torch` extra, or use a .safetensors file."
        ) from error
    except Exception as error:  # each format has its own errors for a damaged file
        raise UserError(
            f"Could not read {path} ({type(error).__name__}). It is damaged, or holds more than tensors, "
            "and code in a file is never run. Save the state dict alone, and try again."
        ) from error
