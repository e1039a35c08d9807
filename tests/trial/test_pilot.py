"""The verdicts of `torchtpu pilot`, and its criteria files."""

import json
import subprocess
import sys

import pytest

from tests.trial.conftest import MLP
from torchtpu._trial import TrialError, criteria, jobs, pilot

CRITERIA = """# for the caf\N{LATIN SMALL LETTER E WITH ACUTE}'s model
target = "v5e-1"
[parity]
tolerance = 1e-3
[memory]
max_fraction = 0.5
"""
SPEED = "[speed]\nmin_speedup = 2\n[cost]\ntpu_per_hour = 3.6\nbaseline_per_hour = 0.36\n"


def outcomes(report):
    return {finding["name"]: finding["outcome"] for finding in report["findings"]}


def test_go_for_parity_and_memory_alone(trial, tmp_path):
    (tmp_path / "pilot.toml").write_text(CRITERIA)
    distributed = (
        "torch.distributed.init_process_group('nccl')\nmodel = "
        "nn.parallel.DistributedDataParallel(model, [0])\noptimizer ="
    )
    source = MLP.replace("optimizer =", distributed).replace("nn.ReLU()", "nn.Dropout()")
    outcome = trial("pilot --steps 8", source)
    assert (outcome.status, outcome.report["verdict"]) == (0, "go"), outcome.output + outcome.errors
    stages = "device check", "memory", "parity", "Fused", "compiled", "resume", "distributed"
    assert outcomes(outcome.report) == dict.fromkeys(stages, "pass")
    assert outcome.report["check"]["target"] == "v5e-1"
    fused = outcome.report["runs"]["fused"]
    assert len(fused["losses"]) == 8 and fused["compile_seconds"] > 0
    assert fused["p95_seconds"] >= fused["steady_seconds"] > 0
    assert "Nothing ran on a TPU" in outcome.output


@pytest.mark.long
def test_wait_when_speed_matters_and_latency_for_inference(trial, tmp_path):
    (tmp_path / "pilot.toml").write_text(CRITERIA + SPEED)
    inference = MLP[: MLP.index("optimizer =")] + "while True:\n    model(torch.ones(4, 20).cuda())"
    outcome = trial("pilot --steps 6", inference)
    report = outcome.report
    assert (outcome.status, report["verdict"], report["speed_is_estimated"]) == (3, "wait", True)
    assert outcomes(report)["min_speedup"] == "open" and outcomes(report)["resume"] == "skipped"
    estimate = report["runs"]["estimate"]
    assert estimate["cost_per_million_examples"] == pytest.approx(
        1e3 * estimate["steady_seconds"] / 4
    )
    assert report["runs"]["fused"]["cost_per_million_examples"] is None  # it was no TPU
    assert "latency" in outcome.output and "v5e-1, estimated" in outcome.output


def test_no_go_for_a_model_that_does_not_fit(trial):
    outcome = trial("pilot --target v5e-1", MLP.replace("64", "1 << 27"))
    assert (outcome.status, outcomes(outcome.report)) == (1, {"device check": "fail"})
    assert "NO-GO" in outcome.output and "too much" in outcome.output


WRONG_OP = """
@torch.library.custom_op("mine::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x * (0.5 if x.is_cpu else 0.51)

while True:"""


@pytest.mark.parametrize(
    ("call", "op"),
    [("model(halve(x))", "mine::halve"), ("model(x if x.is_cpu else x.sin())", "sin")],
)
def test_no_go_names_the_op_that_diverges(call, op, trial):
    outcome = trial("pilot", MLP.replace("while True:", WRONG_OP).replace("model(x)", call))
    assert (outcome.status, outcomes(outcome.report)["parity"]) == (1, "fail"), outcome.errors
    assert f"diverges is {op}, at train.py:{outcome.line_of(call)}, in step 1" in outcome.output


SERVER = """
import http.server, json, sys, torch

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        x = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["x"]
        answer = str(torch.tensor(x, device="tpu").sum().item()).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer)

http.server.ThreadingHTTPServer.request_queue_size = 64
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def test_a_server_under_load(tmp_path):
    (tmp_path / "serve.py").write_text(SERVER)
    (tmp_path / "request.json").write_text('{"x": [1, 2]}', encoding="utf-8-sig")
    (tmp_path / "pilot.toml").write_text("[speed]\nmax_p95_seconds = 10")
    port = jobs.free_port()
    words = (
        f"-m torchtpu pilot --url http://127.0.0.1:{port}/sum --request request.json --json r.json"
    )
    server = f"{sys.executable} serve.py {port}"
    ended = subprocess.run(
        [sys.executable, *words.split(), "--server", server], cwd=tmp_path, timeout=300
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert (ended.returncode, outcomes(report)) == (
        3,
        {"server": "pass", "max_p95_seconds": "open"},
    )
    assert report["runs"]["server"]["p95_seconds"] >= report["runs"]["server"]["steady_seconds"] > 0


@pytest.mark.parametrize(("least", "outcome"), [(2.9, "pass"), (3.1, "fail")])
def test_on_a_tpu_the_faster_mode_decides(least, outcome):
    rates = {"baseline": 100, "fused": 200, "compiled": 300}
    runs = {name: {"examples_per_second": x, "steady_seconds": 1 / x} for name, x in rates.items()}
    (finding,) = pilot._speed(runs, criteria.Criteria(min_speedup=least), has_tpu=True)
    assert finding.outcome == outcome


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_criteria_as_editors_save_them(encoding, newline, tmp_path):
    (path := tmp_path / "pilot.toml").write_text(CRITERIA, encoding=encoding, newline=newline)
    assert criteria.read(path) == criteria.Criteria("v5e-1", tolerance=1e-3, max_fraction=0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[memory\n", "line 1"),
        ("[memory]\nmax_gb = 3", "memory.max_gb is not a criterion. Did you mean memory.max_gib"),
        ("[memory]\nmax_fraction = 90", "at most 1, not 90"),
        ("[speed]\nmin_speedup = '2x'", "should be a number above 0, not '2x'"),
        ("[parity]\nallow_fallbacks = 'no'", "true or false"),
        ("target = 'a100'", "unknown TPU target 'a100'"),
        ("[cost]\nmax_per_million_examples = 1", "needs cost.tpu_per_hour"),
    ],
)
def test_faulty_criteria(text, message, tmp_path):
    (path := tmp_path / "pilot.toml").write_text(text)
    with pytest.raises(TrialError, match=f"pilot.toml is faulty: .*{message}"):
        criteria.read(path)
