"""Tensors that go to other libraries and processes, and parts of storages."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.testing import assert_close


def numbers(*shape):
    return torch.arange(float(np.prod(shape))).view(shape)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t()[1:], lambda x: x[:0]])
def test_dlpack_gives_a_copy_to_the_host(view):
    x, expected = view(numbers(2, 3).to("tpu")), view(numbers(2, 3))
    assert_close(torch.from_dlpack(x, device="cpu", copy=True), expected)
    assert_close(torch.from_dlpack(x, device="cpu"), expected)
    assert np.array_equal(np.from_dlpack(x, device="cpu", copy=True), expected.numpy())


def test_dlpack_copies_only_if_asked():
    x = numbers(4).to("tpu")
    lent, copied = torch.from_dlpack(x[1:]), torch.from_dlpack(x, copy=True)
    lent.add_(10)
    assert x.tolist() == [0, 11, 12, 13] and copied.tolist() == [0, 1, 2, 3] and copied.is_tpu
    with pytest.raises(ValueError, match="without copying"):
        torch.from_dlpack(x, device="cpu", copy=False)
    with pytest.raises((BufferError, RuntimeError, ValueError), match="device"):
        np.from_dlpack(x)


def test_dlpack_takes_an_array_to_the_device():
    moved = torch.from_dlpack(np.arange(3), device="tpu")
    assert moved.is_tpu and moved.tolist() == [0, 1, 2]


def test_a_slice_of_a_storage_shares_its_bytes():
    def run(device):
        x = torch.arange(6, dtype=torch.int16).to(device)
        part = x.untyped_storage()[4:10]
        before = part.tolist()
        over = x.new_empty(0).set_(part)
        over[1:].mul_(3)
        part[0] = 9
        stream = io.BytesIO()
        torch.save(over, stream)
        stream.seek(0)
        return before, x.tolist(), over.clone().tolist(), torch.load(stream).tolist()

    assert run("tpu") == run("cpu")


def sent(value):
    """As another process would receive it."""
    return pickle.loads(ForkingPickler.dumps(value))


def test_sent_tensors_keep_their_values_and_aliases():
    x = numbers(2, 3).to("tpu")
    whole, row, empty, sparse = sent([x, x[1], x.new_empty(0), torch.eye(2).to_sparse().to("tpu")])
    assert whole.is_tpu and empty.is_tpu and sparse.to_dense().tolist() == [[1, 0], [0, 1]]
    del x
    row.zero_()
    assert whole.tolist() == [[0, 1, 2], [0, 0, 0]]


@pytest.mark.parametrize(
    "write",
    [lambda x: x.add_(1), lambda x: x.copy_(x + 1), lambda x: x.copy_(numbers(3) + 1)],
)
def test_a_write_that_another_holder_would_miss_is_refused(write):
    x = numbers(3).to("tpu")
    received = sent(x)
    for holder in (x, received):
        with pytest.raises(RuntimeError, match="another process also holds"):
            write(holder)
    assert x.tolist() == received.tolist() == [0, 1, 2]
    del received, holder
    assert write(x).tolist() == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.not_posed
def test_a_spawned_process_runs_a_model_and_answers(run_script):
    run_script("""
        import torch, torch.multiprocessing as mp

        def answer(model, inputs, connection):
            connection.send(model(inputs).detach())
            connection.recv()

        if __name__ == "__main__":
            model, inputs = torch.nn.Linear(3, 2), torch.randn(4, 3)
            expected = model(inputs).detach()
            model.to("tpu").share_memory()
            ours, theirs = mp.Pipe()
            arguments = model, inputs.to("tpu"), theirs
            child = mp.get_context("spawn").Process(target=answer, args=arguments)
            child.start()
            theirs.close()
            result = ours.recv()
            ours.send("done")
            child.join()
            assert result.is_tpu and child.exitcode == 0
            torch.testing.assert_close(result.cpu(), expected, rtol=1e-2, atol=1e-2)
            assert not model.weight.detach().zero_().any()
    """)
