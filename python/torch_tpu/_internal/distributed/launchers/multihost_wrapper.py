from torch_tpu.tpu.distributed import set_tpu_launch_env


def prepare_tpu_environment() -> None:
    set_tpu_launch_env()
