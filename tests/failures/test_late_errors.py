"""An error that the device finds late harms no saved file, and is not lost at exit."""

import pickle
import threading
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException


def with_open_file(save):
    def run(model, folder):
        with (folder / "model").open("wb") as file:
            save(model.state_dict(), file)

    return run


def save_safetensors(model, folder):
    pytest.importorskip("safetensors.torch").save_file(model.state_dict(), folder / "model")


def save_and_rotate(model, folder):
    accelerate = pytest.importorskip("accelerate")
    project = accelerate.utils.ProjectConfiguration(
        folder, automatic_checkpoint_naming=True, total_limit=1
    )
    accelerator = accelerate.Accelerator(project_config=project)
    accelerator.prepare(model)
    accelerator.save_state()


def save_on_another_thread(model, folder):
    errors = []

    def save():
        try:
            torch.save(model.state_dict(), folder / "model")
        except IndexError as error:
            errors.append(error)

    thread = threading.Thread(target=save)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


SAVERS = {
    "torch.save": lambda model, folder: torch.save(model.state_dict(), folder / "model"),
    "legacy": lambda model, folder: torch.save(
        model.state_dict(), folder / "model", _use_new_zipfile_serialization=False
    ),
    "an open file": with_open_file(torch.save),
    "pickle": with_open_file(pickle.dump),
    "jit": lambda model, folder: torch.jit.script(model).save(folder / "model"),
    "dcp": lambda model, folder: dcp.save(model.state_dict(), checkpoint_id=folder, no_dist=True),
    "safetensors": save_safetensors,
    "accelerate": save_and_rotate,
    "another thread": save_on_another_thread,
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("saver", "is_launched"),
    [*((saver, True) for saver in SAVERS), ("torch.save", False), ("pickle", False)],
)
def test_the_last_good_checkpoint_survives(saver, is_launched, tmp_path):
    model = torch.nn.Embedding(10, 4).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train_and_save(token):
        model(torch.tensor([token]).to("tpu")).sum().backward()
        if is_launched:
            optimizer.step()
        else:
            model.weight.data -= model.weight.grad
        with warnings.catch_warnings(action="ignore"):
            SAVERS[saver](model, tmp_path)

    train_and_save(1)
    good = contents(tmp_path)
    with pytest.raises((IndexError, CheckpointException), match="out of"):
        train_and_save(10)
    assert good and contents(tmp_path) == good


def test_writing_other_files_cuts_no_step(tmp_path):
    (tmp_path / "old").write_text("old")
    torch.tpu.synchronize()
    launches = torch.tpu.stats()["launches"]
    with torch.tpu.set_eager_mode("fused"):
        x = torch.ones(3, device="tpu") * 2
        (tmp_path / "old").write_text("no op can fail yet")
        y = x[torch.tensor([1]).to("tpu")]
        (tmp_path / "new").write_text("nothing is lost here")
        assert torch.tpu.stats()["launches"] == launches and y.item() == 2


BAD_INDEX = """
import atexit, multiprocessing, sys, torch

def look_up():
    torch.nn.functional.embedding(torch.tensor([10]).to("tpu"), torch.ones(10, 4).to("tpu"))

atexit.register(print, "the user's handler ran")
"""


@pytest.mark.slow
@pytest.mark.not_strict
def test_an_unread_error_fails_a_forked_worker_and_the_process(run_script):
    source = """
worker = multiprocessing.get_context("fork").Process(target=look_up)
worker.start()
worker.join()
print(worker.exitcode)
look_up()
"""
    ended = run_script(BAD_INDEX + source, check=False)
    assert (ended.returncode, ended.stdout) == (1, "1\nthe user's handler ran\n")
    assert ended.stderr.count("IndexError") == 2


@pytest.mark.slow
@pytest.mark.not_strict
def test_an_unread_error_leaves_a_failing_status_alone(run_script):
    source = "look_up(); sys.exit(7)"
    ended = run_script(BAD_INDEX + source, check=False, TORCH_TPU_EAGER_MODE="strict")
    assert ended.returncode == 7 and "IndexError" in ended.stderr
