"""ReLU, with a gradient that is a product.

`jax.nn.relu`'s selects from zeros, which XLA's CPU backend stores as an array and reads a pixel at a time.
"""

import jax
import jax.numpy as jnp

relu = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
relu.defjvps(lambda tangent, y, _: tangent * (y > 0))
