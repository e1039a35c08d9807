"""Brings out an error that the device has found, before a file is harmed and before the exit.

Such an error waits for the next read. A saver reads only once it has emptied the last good file,
and a script may end with no read at all.
"""

import functools
import multiprocessing
import multiprocessing.util
import operator
import os
import sys
import traceback
from typing import Any

import torch

from torch_tpu import _core
from torch_tpu._reports import _location
from torch_tpu._startup import _settings
from torch_tpu._startup._imports import after_import

# What opens files without Python's help, deletes older ones first, or writes on several ranks.
_SAVERS = {
    "torch._C": (
        "PyTorchFileWriter.__init__",  # torch.save, torch.export.save and torch.package
        "ScriptModule.save",
        "ScriptModule._save_for_mobile",
        "ScriptFunction.save",
    ),
    "torch.distributed.checkpoint.filesystem": ("FileSystemWriter.prepare_local_plan",),
    "accelerate.accelerator": ("Accelerator.save_state", "Accelerator.save_model"),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
}


def watch() -> None:
    """For a process that has opened the device."""
    for module, names in _SAVERS.items():
        after_import(module, functools.partial(_guard_savers, names))
    torch.save = torch.serialization.save = _rehearsed(torch.save)
    sys.addaudithook(_before_emptying_a_file)
    if multiprocessing.parent_process():  # a forked worker skips atexit
        multiprocessing.util.Finalize(None, _end_worker, exitpriority=0)


def _drives_the_device() -> bool:
    """Other threads must not cut this one's step. See `record` in bridge/operator.cpp."""
    return not torch.autograd.is_multithreading_enabled()


def _may_wait() -> bool:
    return not (_core.is_forked() or _core.call("tt_is_tracing") or torch.compiler.is_compiling())


def _guard_savers(names: tuple[str, ...], module: Any) -> None:
    for name in names:
        owner, _, method = name.rpartition(".")
        try:
            save = operator.attrgetter(name)(module)
        except AttributeError:  # not in this release
            continue
        setattr(getattr(module, owner), method, _guarded(save))


def _guarded(save: Any) -> Any:
    @functools.wraps(save)
    def check_and_save(*args: Any, **kwargs: Any) -> Any:
        if _may_wait():
            _core.check("tt_report_failures", _drives_the_device())
        return save(*args, **kwargs)

    return check_and_save


def _rehearsed(save: Any) -> Any:
    """A tensor that an earlier error has lost would raise only when its turn to be written came."""

    @functools.wraps(save)
    def rehearse_and_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        if _may_wait() and _core.lost_addresses():
            with open(os.devnull, "wb") as nowhere:
                save(obj, nowhere, *args, **kwargs)
        return save(obj, f, *args, **kwargs)

    return rehearse_and_save


@_location.hidden_from_dynamo
def _before_emptying_a_file(event: str, arguments: tuple[Any, ...]) -> None:
    """Covers the savers that are handed an open file, such as pickle."""
    if event == "open" and arguments[2] & os.O_TRUNC and _drives_the_device() and _may_wait():
        path = arguments[0]
        if not isinstance(path, int) and os.path.isfile(path):
            _core.check("tt_report_failures", True)


def report_at_exit(has_crashed: bool) -> bool:
    """Shows an error that nothing has raised, and tells whether there was one.

    After a crash nothing more is launched, since other ranks may never join in.
    """
    try:
        _core.check("tt_report_failures", not has_crashed)
    except Exception as error:
        text = "".join(traceback.format_exception_only(error)).rstrip()
        _settings.say(f"the program ended before this error could be raised:\n{text}")
        _core.call("tt_fail_at_exit")
        return True
    return False


def _end_worker() -> None:
    if report_at_exit(has_crashed=isinstance(sys.exception(), Exception | KeyboardInterrupt)):
        leave = os._exit  # how a forked worker ends, with a status that is already chosen
        os._exit = lambda status: leave(status or 1)
