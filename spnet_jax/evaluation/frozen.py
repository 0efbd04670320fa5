"""A model made ready for inference, with all the work on its weights done once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.extend.core import Var

from spnet_jax.models.spnet import coarsest_logits
from spnet_jax.nn import ConvNorm


class Architecture(NamedTuple):
    """A model without its arrays. Equal ones share their compiled functions."""

    graph: nnx.GraphDef[Any]
    structure: Any

    def bind(self, arrays: list[jax.Array]) -> Callable[..., jax.Array]:
        def logits(*inputs: jax.Array) -> jax.Array:
            model = nnx.merge(self.graph, jax.tree.unflatten(self.structure, arrays), copy=True)
            return coarsest_logits(model, *inputs)

        return logits


class Frozen(NamedTuple):
    architecture: Architecture
    arrays: list[jax.Array]
    classes: int
    logit_bytes: int  # for the inputs that it was frozen with


def freeze(model: nnx.Module, inputs: list[jax.ShapeDtypeStruct]) -> Frozen:
    """Folds each batch norm into its convolution, and stores each array in the type that it is used in."""
    model = nnx.clone(model)
    model.eval()
    for layer in [module for _, module in nnx.iter_modules(model) if type(module) is ConvNorm]:
        layer.fold()
    graph, state = nnx.split(model)
    arrays, structure = jax.tree.flatten(state)
    architecture = Architecture(graph, structure)

    program = jax.make_jaxpr(lambda arrays, inputs: architecture.bind(arrays)(*inputs))(arrays, inputs)
    uses: dict[Var, set[Any]] = {variable: set() for variable in program.jaxpr.invars}
    for equation in program.eqns:
        cast = equation.params["new_dtype"] if equation.primitive.name == "convert_element_type" else None
        for variable in equation.invars:
            if isinstance(variable, Var) and variable in uses:
                uses[variable].add(cast)
    stored = [
        array.astype(*casts) if len(casts) == 1 and None not in casts else array
        for array, casts in zip(arrays, uses.values(), strict=False)
    ]
    logits = program.out_avals[0]
    return Frozen(architecture, stored, logits.shape[-1], logits.size * logits.dtype.itemsize)
