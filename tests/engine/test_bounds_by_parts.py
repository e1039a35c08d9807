"""Bounds that are set by hand, and programs of which only a part can be bounded."""

import pytest
import torch
from torch.nn import functional

from torch_tpu._internal import dynamism

OBSTACLES = {
    "a form that follows the size": lambda x: torch.fft.fft(x, dim=1).real,
    "a size that cannot be padded": lambda x: torch.linalg.cholesky_ex(
        x @ x.mT + 99 * torch.eye(x.size(1), device=x.device)
    ).L[..., :4],
    "a table that follows the size": lambda x: (
        functional.interpolate(x.mT, size=x.size(1) + 3, mode="linear").mT
    ),
}


@pytest.fixture(autouse=True)
def no_programs():
    torch.tpu._clear_cache()


def layers(x):
    for _ in range(3):
        x = (x.softmax(1) + x.mean(1, keepdim=True)).tanh()
    return x


def programs_for(function, lengths, mark=None):
    """Compares with the CPU at each length. Returns the text of each program that was new."""
    seen, news = set(), []
    for length in lengths:
        torch.manual_seed(length)
        x = torch.randn(2, length, 4)
        on_device = x.to("tpu")
        if mark:
            mark(on_device)
        with torch.tpu.capture() as programs:
            ours = function(on_device).cpu()
        with torch.compiler.set_stance("force_eager"):
            torch.testing.assert_close(ours, function(x), rtol=1e-4, atol=1e-4)
        news.append({program.stablehlo() for program in programs} - seen)
        seen |= news[-1]
    return news


@pytest.mark.parametrize("name", OBSTACLES)
@pytest.mark.needs("obstacle_splits")
def test_only_the_op_that_cannot_be_bounded_is_compiled_for_each_size(name):
    news = programs_for(lambda x: layers(OBSTACLES[name](layers(x))), range(17, 26))
    assert "stablehlo.tanh" in "".join(news[0])
    assert "stablehlo.tanh" not in "".join(text for new in news[-3:] for text in new)


@pytest.mark.slow
def test_so_it_is_under_compile(fresh_dynamo):
    obstacle = OBSTACLES["a form that follows the size"]
    function = torch.compile(lambda x: layers(obstacle(layers(x))), dynamic=True)
    news = programs_for(function, range(17, 26))
    assert all(news)
    assert "stablehlo.tanh" not in "".join(text for new in news[-3:] for text in new)


@pytest.mark.needs("obstacle_splits")
def test_a_size_that_stays_is_one_program_again():
    def function(x):
        return layers(torch.fft.fft(layers(x), dim=1).real)

    programs_for(function, range(17, 23))
    x = torch.ones(2, 22, 4).to("tpu")
    launches = []
    for _ in range(3600):
        torch.tpu.reset_stats()
        function(x).cpu()
        launches.append(torch.tpu.stats()["launches"])
    assert (launches[0], launches[-1]) == (3, 1)


@pytest.mark.slow
@pytest.mark.not_strict
def test_the_log_names_the_obstacle(run_script):
    script = """
        import torch
        for size in range(9, 14):
            torch.fft.rfft(torch.ones(size).to("tpu") + 1).cpu()
    """
    log = run_script(script, TORCH_TPU_LOG="compiles").stderr
    assert "_fft_r2c" in next(line for line in log.splitlines() if "for each size" in line)


def shifted(x):
    return (x[:, 1:] - x[:, :-1]).softmax(1).sum(1) + torch.cat([x, x[:, :2]], 1).amax(1)


LENGTHS = [5, 9, 100, 17, 64, 33, 6]


@pytest.mark.parametrize(
    "mark",
    [
        lambda x: torch.tpu.mark_dynamic(x, -2, max=100),
        lambda x: dynamism.mark_dynamic(x, 1, 2, 100),
    ],
)
def test_a_marked_size_has_one_bounded_program(mark):
    news = programs_for(shifted, LENGTHS, mark)
    assert [len(new) for new in news] == [1, 1, 0, 0, 0, 0, 0]
    assert "2x100x4" in news[1].pop()


def test_unmarked_it_has_several():
    assert sum(map(len, programs_for(shifted, LENGTHS))) > 2


def test_a_mark_holds_in_strict_mode():
    with torch.tpu.set_eager_mode("strict"):
        news = programs_for(shifted, LENGTHS, lambda x: torch.tpu.mark_dynamic(x, 1, max=100))
    assert not any(news[2:])


def test_dynamos_mark_sets_the_bound(fresh_dynamo):
    news = programs_for(
        torch.compile(shifted), LENGTHS, lambda x: torch._dynamo.mark_dynamic(x, 1, min=4, max=100)
    )
    assert not any(news[2:])
    assert "2x100x4" in news[1].pop()


def test_a_mark_that_cannot_hold():
    x = torch.ones(3, 9, device="tpu")
    with pytest.raises(ValueError, match="max is 8, but .* dimension 1, 9"):
        torch.tpu.mark_dynamic(x, 1, max=8)
    with pytest.raises(ValueError, match="lower_bound is 4"):
        dynamism.mark_dynamic(x, 0, 4, 8)
    with pytest.raises(IndexError):
        torch.tpu.mark_dynamic(x, 2, max=8)
