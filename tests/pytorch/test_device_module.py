"""torch.tpu, torch.accelerator, and Google's names for the same things."""

import copy
import pickle
import sys
import warnings

import pytest
import torch

import torch_tpu.api
from torch_tpu import _loader
from torch_tpu._internal import execution_mode, sync
from torch_tpu._internal.sync.sync import synchronize
from torch_tpu._startup import _hooks

EagerMode = torch.tpu.EagerMode
MEBIBYTE = 1 << 20


@pytest.fixture(autouse=True)
def idle_and_fused(no_garbage):
    with torch.tpu.set_eager_mode("fused"):
        torch.tpu.init()
        torch.tpu.synchronize()
        torch.tpu.reset_stats()
        yield


def on_device(*values):
    return torch.tensor(values, dtype=torch.float32).to("tpu")


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def test_it_is_the_accelerator():
    assert torch.accelerator.is_available() and torch.get_device_module() is torch.tpu
    assert torch.accelerator.device_count() == torch.tpu.device_count() == 1
    assert torch.accelerator.current_device_index() == torch.tpu.current_device() == 0
    assert torch.tpu.is_initialized() and torch.tpu._initialized
    assert not torch.tpu._is_in_bad_fork()


def test_generated_methods():
    x = torch.ones(2).tpu()
    assert x.is_tpu and x.device == torch.device("tpu", 0) and not x.cpu().is_tpu
    assert torch.nn.Linear(1, 1).tpu().weight.is_tpu and x.untyped_storage().is_tpu


@pytest.mark.parametrize("device", [None, 0, -1, "tpu", "tpu:0", torch.device("tpu")])
def test_ways_to_select_the_device(device):
    torch.tpu.set_device(device)
    with torch.tpu.device(device), torch.tpu.device_of(torch.ones(1)):
        assert torch.empty(1, device="tpu").device.index == 0


@pytest.mark.parametrize(
    ("device", "exception"),
    [(1, RuntimeError), ("tpu:3", RuntimeError), ("cpu", ValueError), (0.5, TypeError)],
)
def test_a_wrong_device(device, exception):
    for name in ("set_device", "synchronize", "memory_stats", "get_rng_state", "current_stream"):
        with pytest.raises(exception, match="device"):
            getattr(torch.tpu, name)(device)


def test_properties():
    properties = torch.tpu.get_device_properties(0)
    assert properties.name == torch.tpu.get_device_name("tpu")
    assert ("TPU" in properties.name) == (torch.tpu.platform() == "tpu")
    assert torch.bfloat16 in torch.tpu.get_device_capability()["supported_dtypes"]
    free, total = torch.tpu.mem_get_info()
    assert 0 < free <= total == properties.total_memory


def test_memory_statistics(no_garbage):
    torch.tpu.synchronize()
    torch.tpu.empty_cache()
    torch.tpu.reset_peak_memory_stats()
    torch.tpu.reset_accumulated_memory_stats()
    allocated, reserved = torch.tpu.memory_allocated(), torch.tpu.memory_reserved()

    x = torch.ones(MEBIBYTE // 4).to("tpu")
    y = x + 1
    torch.tpu.synchronize()
    assert torch.tpu.memory_allocated() == allocated + 2 * MEBIBYTE
    assert torch.tpu.memory_reserved() == reserved + 2 * MEBIBYTE

    del x, y
    torch.tpu.empty_cache()
    assert (torch.tpu.memory_allocated(), torch.tpu.memory_reserved()) == (allocated, reserved)
    peak = torch.tpu.max_memory_allocated()
    assert peak == torch.accelerator.max_memory_allocated() >= allocated + 2 * MEBIBYTE
    assert torch.tpu.max_memory_reserved() >= reserved + 2 * MEBIBYTE
    assert torch.tpu.memory_stats()["allocated_bytes.all.freed"] >= 2 * MEBIBYTE
    assert torch.tpu.memory_stats_as_nested_dict()["active_bytes"]["all"]["peak"] == peak
    assert f"{peak:,}" in torch.tpu.memory_summary()

    torch.tpu.reset_peak_memory_stats()
    assert torch.tpu.max_memory_allocated() == allocated


def test_streams_share_one_queue():
    default, side = torch.tpu.current_stream(), torch.tpu.Stream()
    assert default == torch.tpu.default_stream() != side and side.device.type == "tpu"
    x = on_device(1, 2)
    side.wait_stream(default)
    with torch.tpu.stream(side), torch.tpu.stream(None):
        assert torch.tpu.current_stream() == side
        assert torch.accelerator.current_stream().stream_id == side.stream_id
        y = x * 2
        x.record_stream(side)
    default.wait_event(side.record_event())
    assert torch.tpu.current_stream() == default
    assert torch.tpu.stats()["launches"] == 0, "a wait between streams cut the step"
    assert (y + x).tolist() == [3, 6]
    side.synchronize()
    assert side.query()


def test_events():
    start, end = torch.tpu.Event(enable_timing=True), torch.tpu.Event(enable_timing=True)
    assert isinstance(start, torch.tpu.Event) and not isinstance(None, torch.tpu.Event)
    torch.tpu.current_stream().record_event(start)
    start.wait(torch.tpu.Stream())
    y = on_device(1, 2) * 2
    end.record(torch.tpu.current_stream())
    end.synchronize()
    assert end.query() and start.elapsed_time(end) > 0
    assert torch.tpu.stats()["launches"] == 1 and y.tolist() == [2, 4]
    with pytest.raises(NotImplementedError, match="processes"):
        torch.tpu.Event(interprocess=True)


def test_random_state():
    def draw():
        return torch.rand(4, device="tpu").tolist()

    torch.manual_seed(5)
    assert torch.tpu.initial_seed() == torch.tpu.default_generators[0].initial_seed() == 5
    first, states, second = draw(), torch.tpu.get_rng_state_all(), draw()
    assert first != second
    torch.tpu.set_rng_state_all(state.to("tpu") for state in states)
    with torch.random.fork_rng(device_type="tpu"):
        assert draw() == second
    assert draw() == second
    torch.tpu.manual_seed_all(5)
    assert draw() == first
    torch.tpu.seed()
    assert torch.tpu.initial_seed() != 5


def test_autocast():
    x = torch.ones(2, 2).to("tpu")
    with torch.tpu.amp.autocast():
        assert (x @ x).dtype == torch.bfloat16
    with torch.tpu.amp.autocast(dtype=torch.float16):
        assert (x @ x).dtype == torch.float16
    assert (x @ x).dtype == torch.float32
    assert torch.tpu.amp.GradScaler(init_scale=4.0).scale(x).tolist() == [[4, 4], [4, 4]]


def test_ways_to_set_the_mode():
    torch.tpu.set_eager_mode("Strict")
    assert torch.tpu.eager_mode is EagerMode.DEFER_NEVER is EagerMode.STRICT
    with pytest.raises(KeyError), torch.tpu.set_eager_mode(EagerMode.DEBUG):
        assert execution_mode.eager_mode.name == "DEFER_NEVER_AND_LAUNCH_BLOCKING"
        raise KeyError
    assert torch.tpu.eager_mode == "strict"

    execution_mode.eager_mode = "DeferAndFuse"
    mode_inside = torch.tpu.set_eager_mode("debug")(torch.tpu.get_eager_mode)
    assert (torch.tpu.eager_mode, mode_inside(), torch.tpu.eager_mode) == (
        "fused",
        "debug",
        "fused",
    )

    with pytest.raises(ValueError, match="debug, strict, fused"):
        torch.tpu.eager_mode = "lazy"
    with pytest.raises(TypeError, match="EagerMode"):
        torch.tpu.set_eager_mode(2)


def test_check_nans_restores_anomaly_mode():
    with torch.tpu.check_nans():
        assert torch.is_anomaly_enabled() and not torch.is_anomaly_check_nan_enabled()
    assert not torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
    with torch.autograd.set_detect_anomaly(True):
        with torch.tpu.check_nans():
            assert torch.is_anomaly_check_nan_enabled()
        assert torch.is_anomaly_enabled()


def test_precision():
    with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
        assert torch.get_float32_matmul_precision() == "medium"
    assert torch.get_float32_matmul_precision() == "highest"
    with pytest.warns(UserWarning, match="stays off"):
        torch.tpu.allow_excess_precision = True
    assert not torch.tpu.allow_excess_precision


def test_counters():
    torch.tpu._clear_cache()
    x = on_device(1, 2, 3)
    for _ in range(3):
        assert (x * x).tolist() == [1, 4, 9]
    counts = torch.tpu.stats()
    assert (counts["launches"], counts["compiles"], counts["memory_hits"]) == (3, 1, 2)
    assert counts["cuts"] == {"read": 3} and counts["compile_seconds"] > 0 and counts["ops"] >= 3
    assert torch.tpu._get_cache_stats().num_cache_reqs == torch.tpu._get_cache_requests() == 3
    assert (torch.tpu._get_cache_hits(), torch.tpu._get_cache_misses()) == (2, 1)
    torch.tpu.reset_stats()
    assert not any(torch.tpu.stats().values())


def test_capture_keeps_its_programs_when_the_block_fails():
    x = on_device(1, 2)
    before = x.exp()
    with pytest.raises(KeyError), torch.tpu.capture() as programs:
        inside = before.tanh()
        raise KeyError
    (program,) = programs
    assert "stablehlo.tanh" in program.stablehlo() and "exponential" not in program.stablehlo()
    torch.testing.assert_close(inside.cpu(), x.cpu().exp().tanh())
    with pytest.raises(ValueError, match="v6e-8"):
        program.compile_for("v9")
    with pytest.raises(TypeError, match="v6e-8"):
        program.stablehlo(8)
    with pytest.raises(TypeError, match="stablehlo"):
        copy.deepcopy(program)


@pytest.mark.parametrize("wait", [False, True])
def test_googles_synchronize(wait):
    y = on_device(1) + 1
    synchronize(y, wait=wait)
    assert torch.tpu.stats()["launches"] == 1 and y.item() == 2


def test_googles_other_names():
    _loader.load()
    assert torch_tpu.api.tpu_device() == torch.device("tpu")
    assert sync.synchronize is synchronize
    assert execution_mode.set_eager_mode is torch.tpu.set_eager_mode


def test_only_an_optimizer_on_the_device_ends_a_step():
    weight = on_device(1).requires_grad_()
    weight.grad = on_device(2) * 2
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    assert torch.tpu.stats()["launches"] == 0
    torch.optim.SGD([weight], lr=0.5).step()
    assert torch.tpu.stats()["cuts"] == {"step": 1} and weight.item() == -1


def test_a_fallback_is_counted_and_warned_of_once(allow_fallback):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            line = next_line()
            _hooks.on_fallback("aten::counted.out", "no rule")
    (warning,) = caught
    assert warning.category is torch.tpu.FallbackWarning
    assert all(words in str(warning.message) for words in ("aten::counted.out", "no rule", line))
    assert torch.tpu.stats()["fallbacks"] == {"aten::counted.out": 2}


def test_a_fallback_can_be_an_error(monkeypatch, allow_fallback):
    monkeypatch.setattr("torch_tpu._ops._fallback.allowed", None)
    assert execution_mode.enable_cpu_fallback
    monkeypatch.setenv("TORCH_TPU_FALLBACK", "Error")
    assert not execution_mode.enable_cpu_fallback
    monkeypatch.delenv("TORCH_TPU_FALLBACK")
    execution_mode.enable_cpu_fallback = False
    with pytest.raises(NotImplementedError, match="aten::refused.*no rule"):
        _hooks.on_fallback("aten::refused", "no rule")
    assert torch.tpu.stats()["fallbacks"] == {}


def test_the_location_in_backward_names_both_lines():
    seen = []
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        forward_line = next_line()
        y = on_device(1).requires_grad_().exp()
        # The hook's frames are not the user's, as with a call from the bridge.
        hook = compile("lambda _: report(locate())", torch.__file__, "eval")
        y.grad_fn.register_prehook(
            eval(hook, {"report": seen.append, "locate": _hooks.user_location})
        )
        backward_line = next_line()
        y.backward()
    assert seen == [f"{backward_line}, in ExpBackward0, the backward of {forward_line}"]


def test_the_module_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps(torch.tpu)) is torch.tpu
