"""Opening the dataset that a config names."""

from dataclasses import replace

from etils import epath

from spnet_jax.config import DataConfig
from spnet_jax.data import shapes
from spnet_jax.data.dataset import Color, Dataset
from spnet_jax.data.folder import open_folder
from spnet_jax.data.holdout import with_holdout
from spnet_jax.data.labels import LabelMap, user_labels
from spnet_jax.data.layouts import LAYOUTS, Layout
from spnet_jax.errors import UserError
from spnet_jax.files import absolute

_BENCHMARKS = ("ade20k", "cityscapes", "pascal_context", "voc", "voc_aug", "camvid")


def open_dataset(config: DataConfig, holdout_edge: str | None = None) -> Dataset:
    if config.name == "shapes":
        return shapes.open_shapes()
    if config.root is None or not absolute(config.root).is_dir():
        cause = f"There is no folder {config.root}." if config.root else "data.root is not set."
        known = LAYOUTS.get(config.name)
        hint = f" It must hold {known.images} and {known.masks[0]}. {known.help}" if known else ""
        raise UserError(f"{cause} Set data.root to the dataset's folder.{hint}")
    if config.name == "tfds":
        from spnet_jax.data.tfds_reader import open_tfds  # TFDS takes seconds to import

        return with_holdout(open_tfds(config), config, holdout_edge)
    layout = _layout(config)
    dataset = open_folder(config.root, layout, _labels(config, layout))
    if config.name in _BENCHMARKS:  # a missing split of theirs is a fault, not a reason to make one up
        return dataset
    return with_holdout(dataset, config, holdout_edge, layout.source_of)


def classes_of(config: DataConfig) -> tuple[tuple[str, ...], tuple[Color, ...]]:
    """Class names and colours, without the files where those are not needed."""
    if config.name in _BENCHMARKS or (config.classes and config.name not in ("shapes", "tfds")):
        labels = _labels(config, LAYOUTS.get(config.name))
        return labels.names, labels.colors
    dataset = open_dataset(config)
    return dataset.classes, dataset.colors


def _layout(config: DataConfig) -> Layout:
    if config.name == "folder" and not (config.images and config.masks):
        raise UserError(
            "data.name=folder needs data.images and data.masks, such as 'images/{id}.jpg' and "
            "'masks/{id}.png'. For an export, set data.name to labelme, cvat or roboflow."
        )
    for key, marker in (("images", "{id}"), ("masks", "{id}"), ("lists", "{split}")):
        if (pattern := getattr(config, key)) and (marker not in pattern or pattern.startswith("/")):
            raise UserError(f"data.{key} is '{pattern}'. Make it a path under data.root that contains {marker}.")
    layout = LAYOUTS.get(config.name, Layout("", ()))
    masks = (config.masks,) if config.masks else layout.masks
    return replace(layout, images=config.images or layout.images, masks=masks, lists=config.lists or layout.lists)


def _labels(config: DataConfig, layout: Layout | None) -> LabelMap:
    if config.classes is not None:
        return user_labels(config.classes, config.ignore)
    if layout is None or layout.labels is None:
        raise UserError("Set data.classes to the names in index order, such as data.classes=[background,crop,weed].")
    return layout.labels(epath.Path(config.root or ""), config.ignore or ())
