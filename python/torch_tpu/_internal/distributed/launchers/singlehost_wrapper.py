from torch_tpu.tpu.distributed import set_tpu_launch_env


def prepare_tpu_environment(world_size: int | None = None) -> None:
    set_tpu_launch_env(nnodes=1, nproc_per_node=world_size)
