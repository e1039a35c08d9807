from torch_tpu.tpu.distributed import spmd_safe

__all__ = ["spmd_safe"]
