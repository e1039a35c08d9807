"""A step that zero_grad() follows is launched after it, and so stores no gradients."""

import contextlib

import pytest
import torch

pytestmark = pytest.mark.needs("late_step_cuts")


class Job:
    def __init__(self, device):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(7, 5, bias=False).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.x = torch.randn(3, 7).to(device)

    def backward(self):
        self.model(self.x).square().sum().backward()

    def update(self):
        self.backward()
        self.optimizer.step()


def count(name):
    return torch.tpu.stats()[name]


def in_one_function(job):
    job.backward()
    job.optimizer.step()
    job.optimizer.zero_grad()


def in_the_caller(job):
    with contextlib.nullcontext():
        job.update()
    job.scheduler.step()
    job.model.zero_grad()


@pytest.mark.parametrize("step", [in_one_function, in_the_caller])
def test_each_step_is_one_program_that_returns_only_the_weight(step):
    ours, theirs = Job("tpu"), Job("cpu")
    with torch.tpu.capture() as programs:
        for _ in range(3):
            launches = count("launches")
            step(ours)
            assert count("launches") == launches + 1
            step(theirs)
    (text,) = {program.stablehlo() for program in programs}
    assert text.rpartition("return")[2].count("tensor<") == 1
    torch.testing.assert_close(ours.model.weight.cpu(), theirs.model.weight)


def test_a_step_does_not_wait_for_the_next_batch_to_load():
    job = Job("tpu")
    torch.tpu.synchronize()
    first = count("launches")

    def batches():
        for number in range(3):
            assert count("launches") == first + number
            yield

    for _ in batches():
        job.optimizer.zero_grad()
        job.update()
    job.optimizer.zero_grad()


@pytest.mark.parametrize(
    "between",
    [
        lambda job: job.model.weight.grad.cpu(),
        lambda job: job.model.weight.grad * 2,
        lambda job: job.model.weight.grad.clone(),
        lambda job: job.model.weight.grad,
        lambda job: job.model.weight.data.copy_(torch.ones(5, 7)),
        lambda job: job.model.zero_grad(set_to_none=False) or job.model.weight.grad,
    ],
)
def test_what_comes_before_zero_grad_sees_the_step(between):
    def run(device):
        job = Job(device)
        job.update()
        seen = between(job)
        job.optimizer.zero_grad()
        return seen.cpu(), job.model.weight.cpu()

    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    torch.testing.assert_close(run("tpu"), run("cpu"))
    assert count("cuts")["step"] == 1


def test_an_index_out_of_range_is_still_reported():
    job = Job("tpu")
    job.model(job.x)[torch.tensor([9]).to("tpu")].sum().backward()
    job.optimizer.step()
    job.optimizer.zero_grad()
    with pytest.raises(IndexError, match="out of bounds"):
        torch.tpu.synchronize()
