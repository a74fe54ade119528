"""The dtype policy. Parameters, softmax, normalisation statistics, loop carries and losses are always float32."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

MASKED = -1e9  # not -inf, so that a fully masked softmax stays finite


@dataclasses.dataclass(frozen=True)
class Numerics:
    """How the model is computed. No field changes the result beyond rounding."""

    dtype: str = "float32"  # of activations, their cotangents and the operands of matrix products
    fused_attention: bool = False  # cuDNN's kernel, which lowers only for CUDA
    remat: bool = False

    def einsum(self, formula: str, left: Array, right: Array) -> Array:
        """Contract two arrays, with operands and result in `dtype`."""
        return _contract_arrays(formula, left.astype(self.dtype), right.astype(self.dtype), self.dtype)

    def einsum_to_float32(self, formula: str, left: Array, right: Array) -> Array:
        """Like `einsum`, with a float32 result, for logits. Every axis must appear in two of the three terms."""
        if self.dtype == "float32":
            return self.einsum(formula, left, right)
        return _contract_to_float32(formula, left.astype(self.dtype), right.astype(self.dtype))


FLOAT32 = Numerics()


def _contract_arrays(formula: str, left: Array, right: Array, result_dtype: jax.typing.DTypeLike) -> Array:
    # Without HIGHEST, GPUs and TPUs round float32 operands.
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=result_dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _contract_to_float32(formula: str, left: Array, right: Array) -> Array:
    return _contract_arrays(formula, left, right, jnp.float32)


def _compute_forward(formula: str, left: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    return _contract_arrays(formula, left, right, jnp.float32), (left, right)


def _compute_backward(formula: str, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """Autodiff would leave the cotangent in float32, and with it both backward products."""
    left_axes, right_axes, result_axes = formula.replace("->", ",").split(",")
    left, right = operands
    cotangent = cotangent.astype(left.dtype)
    return (
        _contract_arrays(f"{result_axes},{right_axes}->{left_axes}", cotangent, right, left.dtype),
        _contract_arrays(f"{left_axes},{result_axes}->{right_axes}", left, cotangent, right.dtype),
    )


_contract_to_float32.defvjp(_compute_forward, _compute_backward)
