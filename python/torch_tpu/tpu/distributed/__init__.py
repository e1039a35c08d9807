"""Training on several devices. PyTorch's own torch.distributed does the rest."""

from torch_tpu.tpu.distributed import environment
from torch_tpu.tpu.distributed._backend import rehearse, spmd_safe
from torch_tpu.tpu.distributed._mesh import topology_aware_mesh
from torch_tpu.tpu.distributed.environment import set_tpu_launch_env

__all__ = ["environment", "rehearse", "set_tpu_launch_env", "spmd_safe", "topology_aware_mesh"]
