"""A batch that does not fit is as if it had been skipped."""

from pathlib import Path

import pytest

from tests.posing import posing_as

pytestmark = pytest.mark.not_strict  # each chooses its own plugin

ROOT = Path(__file__).parents[2]

TRAINING = """
    import contextlib, copy, ctypes, resource
    import pytest, torch
    from accelerate.utils import find_executable_batch_size
    from torch import nn, optim
    from torch.testing import assert_close
    from tests.posing import controls, is_posing
    from tests.quick_compiles import use_quick_compiles

    use_quick_compiles()

    @contextlib.contextmanager
    def room_for(mebibytes):
        torch.tpu.synchronize()
        if is_posing():
            controls().strict_plugin_bytes_in_use.restype = ctypes.c_int64
            free, total = torch.tpu.mem_get_info()
            used = controls().strict_plugin_bytes_in_use()
            limit = lambda count: controls().strict_plugin_set_memory_limit(ctypes.c_int64(count))
        else:
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            total = resource.RLIM_INFINITY
            limit = lambda count: resource.setrlimit(resource.RLIMIT_AS, (count, total))
        limit(used + int(mebibytes * 2**20))
        try:
            yield
        finally:
            limit(total)

    class Trainer:
        def __init__(self, device, make_optimizer, width):
            torch.manual_seed(0)
            layers = nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 1)
            self.model, self.device = nn.Sequential(*layers).to(device), device
            self.optimizer = make_optimizer(self.model.parameters())
            self.rows_seen = torch.zeros(()).to(device)

        def step(self, rows):
            x = torch.linspace(-1, 1, rows * 8).view(rows, 8).to(self.device)
            self.model(x).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.rows_seen += rows

        def state(self):
            return self.model.state_dict(), self.optimizer.state_dict()["state"], self.rows_seen

    def compare(make_optimizer, width, steps):
        'Each step is its rows, and the mebibytes that it gets. Gives how many did not fit.'
        ours, theirs = (Trainer(device, make_optimizer, width) for device in ("tpu", "cpu"))
        failures = 0
        for rows, mebibytes in steps:
            try:
                with room_for(mebibytes):
                    ours.step(rows)
                theirs.step(rows)
            except torch.OutOfMemoryError:
                failures += 1
            assert_close(ours.state(), theirs.state(), check_device=False)
        return failures

    def adamw(parameters):
        return optim.AdamW(parameters, lr=1e-4, eps=1e-4)
"""


def test_a_batch_that_the_host_has_no_room_for_loses_nothing(run_script):
    script = """
    steps = [(100_000, 3000), (8, 3000), (100_000, 3000), (8, 3000)]
    assert compare(adamw, 20_000, steps) == 2
    """
    run_script(TRAINING + script, PYTHONPATH=ROOT)


def test_running_out_at_any_point_of_a_step_loses_nothing(run_script):
    script = """
    # A layer's output is 1 MiB, so these fail in forward, in backward and not at all.
    steps = [(256, 0.5), (8, 9), (256, 0.5), (256, 1.5), (256, 2.5), (256, 9)]
    assert 3 <= compare(adamw, 1024, steps) <= 4

    others = (
        lambda parameters: optim.SGD(parameters, 1e-4, momentum=0.9, weight_decay=0.1),
        lambda parameters: optim.NAdam(parameters, 1e-4, eps=1e-4, weight_decay=0.1),
        lambda parameters: optim.AdamW(parameters, 1e-4, eps=1e-4, foreach=False),
    )
    for make_optimizer in others:
        assert compare(make_optimizer, 1024, steps[:3] + steps[1:2]) == 2

    # The weights are 1.25 MiB, so here the gradients fit and the optimizer's state does not.
    assert compare(adamw, 1 << 15, [(1, 2.2), (1, 3.2), (1, 9), (1, 9)]) == 2

    # Padded to the sizes that were seen before, no batch would fit.
    trainer, sizes = Trainer("tpu", adamw, 1024), []

    def train(batch_size):
        assert sizes.count(batch_size) == 0
        sizes.append(batch_size)
        trainer.step(batch_size)
        return batch_size

    with room_for(0.5):
        assert find_executable_batch_size(train, 256, lambda: 8)() == 8
    """
    run_script(TRAINING + script, **posing_as("v6e"), PYTHONPATH=ROOT)


def test_loops_that_are_written_in_other_ways_go_on_too(run_script):
    script = """
    def backward(self, rows, scale=lambda loss: loss):
        loss = self.model(torch.ones(rows, 8).to(self.device)).square().mean()
        scale(loss).backward()
        return loss

    def reading_before_the_update(self, rows):
        backward(self, rows).item()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def replacing_the_data(self, rows):
        self.model.zero_grad()
        loss = backward(self, rows)
        self.rows_seen = self.rows_seen + loss.detach()
        for parameter in self.model.parameters():
            parameter.data = parameter.data - 1e-4 * parameter.grad

    def scaling(self, rows):
        scaler = vars(self).setdefault("scaler", torch.amp.GradScaler(self.device, 4.0))
        self.optimizer.zero_grad()
        backward(self, rows, scaler.scale)
        scaler.step(self.optimizer)
        scaler.update()

    def accumulating(self, rows):
        backward(self, 4)
        with contextlib.suppress(torch.OutOfMemoryError):
            if self.device == "tpu" or rows == 8:
                backward(self, rows)
        self.optimizer.step()
        self.optimizer.zero_grad()

    Trainer.step = accumulating
    assert compare(adamw, 1024, [(8, 9), (1024, 2), (8, 9)]) == 0

    for Trainer.step in (reading_before_the_update, replacing_the_data, scaling):
        assert compare(adamw, 1024, [(8, 9), (1024, 2), (8, 9), (8, 9)]) == 1

    # Here the memory is taken only after the backward pass, so the read is what raises.
    ours, theirs = (Trainer(device, adamw, 1024) for device in ("tpu", "cpu"))
    with contextlib.ExitStack() as limit, pytest.raises(torch.OutOfMemoryError):
        limit.enter_context(room_for(99))
        used, loss = controls().strict_plugin_bytes_in_use(), backward(ours, 1024)
        controls().strict_plugin_set_memory_limit(ctypes.c_int64(used + 2**20))
        loss.item()
    for trainer in (ours, theirs):
        reading_before_the_update(trainer, 8)
    assert_close(ours.state(), theirs.state(), check_device=False)
    """
    run_script(TRAINING + script, **posing_as("v6e"), PYTHONPATH=ROOT)


@pytest.mark.needs("late_step_cuts")
def test_a_step_that_waits_for_zero_grad_is_undone_whole(run_script):
    script = """
    def step(self, rows, is_short=False, drops=True):
        self.model(torch.ones(rows, 8).to(self.device)).square().mean().backward()
        self.optimizer.step()
        if is_short:  # the memory is taken once the step has been put off
            used = controls().strict_plugin_bytes_in_use()
            controls().strict_plugin_set_memory_limit(ctypes.c_int64(used + 2**20))
        if drops:
            self.optimizer.zero_grad()
        self.rows_seen += rows

    for drops in (True, False):
        ours, theirs = (Trainer(device, adamw, 1024) for device in ("tpu", "cpu"))
        for trainer in (ours, theirs):
            step(trainer, 8)
        with room_for(99), pytest.raises(torch.OutOfMemoryError):
            step(ours, 1024, True, drops)
        for trainer in (ours, theirs):
            step(trainer, 8)
        assert_close(ours.state(), theirs.state(), check_device=False)
    """
    run_script(TRAINING + script, **posing_as("v6e"), PYTHONPATH=ROOT)


def test_only_the_updates_after_the_op_that_does_not_fit_are_undone(run_script):
    script = """
    x, wide = torch.ones(4).to("tpu"), torch.ones(1024, 1).to("tpu")
    with room_for(1), pytest.raises(torch.OutOfMemoryError):
        x.add_(1)
        too_large = (wide * wide.T).cos()
        copied = x.add_(10).clone()
        x.add_(too_large.sum())
        x.cpu()
    assert (x.tolist(), copied.tolist()) == ([2] * 4, [12] * 4)
    with pytest.raises(torch.OutOfMemoryError, match="lost"):
        too_large.cpu()
    """
    run_script(TRAINING + script, **posing_as("v6e"), PYTHONPATH=ROOT)


def test_a_save_that_runs_out_or_meets_a_lost_tensor_leaves_the_last_file(run_script):
    script = """
    wide = torch.ones(1024, 1).to("tpu")
    torch.save({"step": 1}, "last.pt")
    with room_for(1):
        state = {"step": 2, "weights": wide, "scores": (wide * wide.T).cos()}
        for _ in ("pending", "lost"):
            with pytest.raises(torch.OutOfMemoryError):
                torch.save(state, "last.pt")
            assert torch.load("last.pt") == {"step": 1}
    torch.save(state["weights"], "last.pt")
    assert torch.equal(torch.load("last.pt"), wide)
    """
    run_script(TRAINING + script, **posing_as("v6e"), PYTHONPATH=ROOT)


def test_pooled_memory_is_reserved_until_the_cache_is_emptied(run_script):
    script = """
        import time, torch

        block = 1 << 26
        x = torch.ones(block // 4, device="tpu") + 1
        torch.tpu.synchronize()
        del x
        while not torch.tpu.memory_reserved():  # the plugin frees it on a thread of its own
            time.sleep(0.01)
        assert torch.tpu.memory_reserved() >= block and not torch.tpu.memory_allocated()
        torch.tpu.empty_cache()
        assert not torch.tpu.memory_reserved()
    """
    run_script(script, timeout=100)


@pytest.mark.slow
def test_blocks_give_way_to_one_program_when_memory_is_short(run_script):
    """Half an update cannot be undone, and a compiled graph's inner values would be stored."""
    script = """
    weights = [torch.ones(32, 32).to("tpu").requires_grad_() for _ in range(400)]
    weights.append(torch.ones(1024, 1024).to("tpu").t().requires_grad_())
    optimizer = optim.AdamW(weights)
    for weight in weights:
        weight.grad = torch.ones(weight.shape).to("tpu")
    optimizer.step()
    before = [weight.detach().cpu() for weight in weights]
    with room_for(2), pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert_close([weight.detach().cpu() for weight in weights], before, rtol=0, atol=0)

    def columns(x):
        tables = [(x[:, None] - x * k).abs() for k in range(24)]
        for _ in range(200):
            x = (x * 0.9).sin()
        return x + sum(table[:, 0] for table in tables)

    x = torch.linspace(0, 1, 2048)
    with room_for(64):
        assert_close(torch.compile(columns, backend="tpu")(x.to("tpu")).cpu(), columns(x))
    """
    run_script(TRAINING + script, PYTHONPATH=ROOT, **posing_as("v6e"))
