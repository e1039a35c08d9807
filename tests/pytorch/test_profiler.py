"""torch.profiler with ProfilerActivity.TPU."""

import collections
import gzip
import json
import re

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from torch_tpu import _core
from torch_tpu._internal import profiler as googles
from torch_tpu._startup import _platform

BOTH = [ProfilerActivity.CPU, ProfilerActivity.TPU]


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(width, width), nn.Tanh())

    def forward(self, x):
        return nn.Softplus()(self.blocks(x)).sum()


def training_step(width):
    model = Net(width).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        loss = model(torch.ones(3, width).to("tpu"))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def count_spans(profiled):
    return collections.Counter(e.name for e in profiled.events() if e.name.startswith("tpu::"))


def locations(program):
    return set(re.findall(r'loc\("(.*)"\)$', program.stablehlo(), re.MULTILINE))


def test_the_timeline_agrees_with_the_counters(mode):
    x = torch.randn(37 + len(mode), 5)
    for _ in range(2):  # or the status of the index checks might be read or uploaded below
        x.to("tpu").cos().cpu()
    torch.tpu._clear_cache()
    torch.tpu.reset_stats()
    with profile(activities=BOTH) as profiled:
        result = x.to("tpu").sin().exp().cpu()
    torch.testing.assert_close(result, x.sin().exp())
    stats, spans = torch.tpu.stats(), count_spans(profiled)
    assert spans["tpu::record"] == stats["ops"] == 2
    assert spans["tpu::compile"] == stats["compiles"] > 0
    assert spans["tpu::launch"] == spans["tpu::cut"] == stats["launches"]
    assert spans["tpu::upload"] == spans["tpu::download"] == 1
    recorded = [e.cpu_parent.name for e in profiled.events() if e.name == "tpu::record"]
    assert recorded == ["aten::sin", "aten::exp"]


@pytest.mark.not_strict
def test_a_chrome_trace_ties_each_program_to_its_launch(tmp_path):
    step = training_step(7)
    with profile(activities=BOTH) as profiled:
        step()
    profiled.export_chrome_trace(str(tmp_path / "trace.json"))
    events = {
        e["name"]: e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    launch, program = events["tpu::launch"], events["tpu::program"]
    assert launch["args"]["launch"] == program["args"]["launch"]
    assert program["ts"] >= launch["ts"]
    assert program["pid"] != launch["pid"]
    assert events["tpu::cut"]["args"]["reason"] == "step"
    assert events["tpu::download"]["args"]["bytes"] == 4
    (row,) = (row for row in profiled.key_averages() if row.key == "tpu::program")
    assert row.self_device_time_total > 0
    assert "Self TPU" in profiled.key_averages().table()


def test_programs_carry_the_users_names():
    step, twin = (torch.manual_seed(0) and training_step(6) for _ in range(2))
    expected = [twin() for _ in range(2)]
    assert step() == expected[0]
    torch.tpu.reset_stats()
    with profile(activities=BOTH), torch.tpu.capture() as programs:
        assert step() == expected[1]
    assert torch.tpu.stats()["compiles"] == 0
    assert locations(programs[0]) >= {
        "Net.blocks.0/addmm",
        "Net.blocks.1/tanh",
        "Net/Softplus/softplus",
        "Net/sum",
        "backward/Net.blocks.1/tanh_backward",
    }
    assert any(name.startswith("Optimizer.step#SGD.step/") for name in locations(programs[0]))


@pytest.mark.not_strict
@pytest.mark.libtpu
def test_any_name_reaches_the_tpu_compiler():
    x = torch.ones(4).to("tpu")
    with (
        profile(activities=[ProfilerActivity.TPU]),
        torch.tpu.capture() as programs,
        torch.tpu.profiler.named_scope('a "b"\\\né'),
    ):
        x.cos().cpu()
    assert locations(programs[0]) == {r"a \22b\22\5C\0A\C3\A9/cos"}
    assert programs[0].compile_for("v5e-1").peak_bytes > 0


def test_a_schedule_profiles_only_its_active_steps():
    step, counts = training_step(5), []
    with profile(
        activities=BOTH,
        schedule=schedule(wait=1, warmup=1, active=2, repeat=2),
        on_trace_ready=lambda profiled: counts.append(count_spans(profiled)),
    ) as profiled:
        for number in range(8):
            with record_function(f"step {number}"):
                step()
            profiled.step()
    assert [(c["tpu::launch"], c["tpu::build"], c["tpu::compile"]) for c in counts] == [
        (2, 1, 0)
    ] * 2


def test_bounded_programs_are_named_too():
    layer = nn.Linear(3, 3).to("tpu")
    with torch.no_grad():
        for length in (9, 10, 11):
            layer(torch.ones(length, 3).to("tpu")).cpu()
        with profile(activities=BOTH), torch.tpu.capture() as programs:
            result = layer(torch.ones(12, 3).to("tpu")).cpu()
        torch.testing.assert_close(result, layer.cpu()(torch.ones(12, 3)))
    assert "Linear/addmm" in locations(programs[0])


def test_a_profile_makes_torch_compile_compile_nothing(fresh_dynamo):
    model, x = torch.compile(Net(4).to("tpu"), backend="tpu"), torch.ones(2, 4).to("tpu")
    expected = model(x).item()
    with torch.compiler.set_stance("fail_on_recompile"), profile(activities=BOTH) as profiled:
        assert model(x).item() == expected
    assert count_spans(profiled)["tpu::launch"] == 1


def test_a_profile_of_the_cpu_alone_has_no_spans():
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        torch.ones(3).to("tpu").neg().cpu()
    assert not count_spans(profiled)


def test_googles_profile_writes_where_xprof_looks(tmp_path):
    handler = googles.xprof_trace_handler(dir_name=tmp_path, worker_rank="3")
    with googles.profile([googles.ProfilerActivity.TPU], on_trace_ready=handler):
        torch.ones(3).to("tpu").neg().cpu()
    (path,) = tmp_path.glob("plugins/profile/*/*_3.trace.json.gz")
    assert b"tpu::launch" in gzip.decompress(path.read_bytes())


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"host_tracer_level": "2"}, ValueError),
        ({"worker_rank": "a/b"}, ValueError),
        ({"experimental_options": {"rate": 0.5}}, TypeError),
    ],
)
def test_wrong_settings_are_refused(settings, error):
    with pytest.raises(error):
        torch.tpu.profiler.TpuProfilerConfig(**settings)


@pytest.mark.not_strict
def test_the_plugins_trace_is_saved_for_xprof(run_script, tmp_path):
    result = run_script(
        """
        import os, torch
        from torch.profiler import profile

        with profile():
            torch.ones(2).neg()
        assert not torch.tpu.is_initialized()

        x = torch.ones(2).to("tpu")
        x.neg().cpu()
        config = torch.tpu.profiler.TpuProfilerConfig(
            run_dir="my # logs", worker_rank=1, host_tracer_level=3, experimental_options={"k": -1}
        )
        for _ in range(2):
            with profile(experimental_config=config):
                x.neg().cpu()
            assert torch.tpu.stats()["compiles"] == 2  # once more, with names
        os.environ["TRACING_PLUGIN_FAILS"] = "1"
        with profile(experimental_config=config) as profiled:
            x.neg().cpu()
        assert "tpu::launch" in profiled.key_averages().table()
        """,
        TORCH_TPU_PLUGIN=_core.LIBRARY_PATH.with_name("libtracing_plugin.so"),
        TRACING_PLUGIN_INNER=_platform.cpu_plugin(),
        TORCH_TPU_XPROF_SESSION_ID="run",
    )
    assert "another tracer is running" in result.stderr
    paths = sorted((tmp_path / "my # logs").glob("plugins/profile/*/*_1.xplane.pb"))
    assert [path.parent.name for path in paths] == ["run", "run_2"]
    options = (
        b"\x10\x03\x18\x01\x20\x00\x28\x01\x38\x01"
        b"\x62\x10\x0a\x01k\x12\x0b\x18\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"
        b"\x62\x20\x0a\x1acheck_experimental_options\x12\x02\x10\x01"
    )
    assert paths[0].read_bytes() == bytes([0x0A, len(options)]) + options
