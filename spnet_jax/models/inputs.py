"""The colour scale that all the models expect."""

import jax.numpy as jnp
import numpy as np

from spnet_jax.nn.arrays import Array

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def normalize(rgb: Array) -> Array:
    """RGB from 0 to 255, channels last, to a model's input."""
    return (jnp.asarray(rgb, jnp.float32) / 255 - MEAN) / STD


def to_colors(images: Array) -> Array:
    """A model's input back to RGB in [0, 1]."""
    return images * STD + MEAN
