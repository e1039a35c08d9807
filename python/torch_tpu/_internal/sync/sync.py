"""Google's way to launch pending work."""

from torch_tpu import _core


def synchronize(tensors: object = None, wait: bool = False) -> None:
    """Launches all pending work, which includes that of `tensors`, and waits if asked to."""
    if wait:
        _core.check("tt_synchronize")
    else:
        _core.poll()
