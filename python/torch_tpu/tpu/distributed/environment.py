"""For launchers other than torchrun, which needs none of this."""

import os

from torch_tpu._startup import _launch


def set_tpu_launch_env(*, nnodes: int | None = None, nproc_per_node: int | None = None) -> None:
    """Sets the slice's shape and addresses in this process, for its workers to inherit.

    By default the job takes all devices of all hosts. Without a TPU there is nothing to set.
    """
    os.environ.update(_launch.job_variables(nnodes, nproc_per_node))
