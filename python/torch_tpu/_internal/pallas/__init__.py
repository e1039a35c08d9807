"""Google's names for torch_tpu.pallas."""

from torch_tpu._internal.pallas import pallas, tpu_torch_pallas
from torch_tpu._internal.pallas.pallas import JaxCallable, get_default_pallas_mesh
from torch_tpu.pallas import custom_jax_kernel, get_pallas_mesh, jax_op

__all__ = [
    "JaxCallable",
    "custom_jax_kernel",
    "get_default_pallas_mesh",
    "get_pallas_mesh",
    "jax_op",
    "pallas",
    "tpu_torch_pallas",
]
