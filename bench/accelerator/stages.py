"""The stages. The report is saved after each process, so a run cut short keeps its work."""

import argparse
import contextlib
import datetime
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bench.accelerator import StageError, building, kit, page, report, sizes, verdicts
from bench.accelerator.processes import Runner
from bench.accelerator.report import Figures

# With "tpu" registered, PyTorch would take it for its accelerator in place of CUDA.
_WITHOUT_US = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
_SMALL_DEMO = ("--steps", "8", "--batch", "2", "--length", "32")
_SHARES_FOR_OUR_DEMO = 6  # it has programs to compile, and the reference has none
_SELFTEST_SHARE = 0.95  # it needs the rest of the time to start, and to write its findings


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._runner = Runner(options.output / report.LOG, options.seconds)
        self.report = report.load(options.output)

    def prepare(self) -> bool:
        """Builds what has changed, and opens the device. Every other stage needs both."""
        with self._recording("build"):
            folder = building.workspace()
            site = building.build(self._runner, folder, self._options.kit)
            self._runner.variables = building.variables_for(site)
            machine = self._examine(site)
            if self.report.is_from_another(machine):
                report.set_aside(self._options.output)
                self.report = report.Report()
            self.report.machine = machine
            print(page.headline(self.report))
        return not verdicts.problems(self.report, "build")

    def stage(self, name: str) -> None:
        with self._recording(name):
            if name == "demo":
                self._demo()
            elif name == "selftest":
                self._selftest()
            else:
                self._benchmark(sizes.PARTS[name])

    def restart_the_clock(self) -> None:
        self._runner.allow(self._options.seconds)

    @contextlib.contextmanager
    def _recording(self, stage: str) -> Iterator[None]:
        print(f"== {stage}", flush=True)
        start, now = time.monotonic(), datetime.datetime.now(datetime.UTC)
        record: Figures = {"began": f"{now:%Y-%m-%d %H:%M} UTC", "failure": "it was interrupted"}
        self.report.stages[stage] = record
        self._save()
        try:
            yield
            del record["failure"]
        except (StageError, OSError) as error:
            record["failure"] = str(error)
        record["seconds"] = round(time.monotonic() - start)
        self.report.stages[stage] = record  # the report may be a new one by now
        self._save()
        print(f"{stage}: {page.outcome(self.report, stage)} in {record['seconds']} s")
        for problem in verdicts.problems(self.report, stage):
            print(f"  {problem}".replace("\n", "\n    "))

    def _save(self) -> None:
        report.save(self.report, self._options.output)
        (self._options.output / report.PAGE).write_text(page.render(self.report))

    def _ask(
        self, *arguments: str, variables: Mapping[str, str] | None = None, jobs_after: int = 0
    ) -> Figures:
        """Runs Python. The last argument that it gets is a file for its answer."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "answer.json")
            failure = self._runner.run([sys.executable, *arguments, path], variables, jobs_after)
            try:
                figures: Figures = json.loads(path.read_text())
            except (OSError, ValueError):
                figures, failure = {}, failure or "it ended without an answer"
        return figures | ({"failure": failure} if failure else {})

    def _examine(self, site: Path) -> dict[str, Any]:
        seen = self._ask("-m", "bench.accelerator.machine", "look", jobs_after=1)
        if "platform" not in seen:
            raise StageError(f"importing the build failed: {seen['failure']}")
        if not Path(seen["package"]).is_relative_to(site):
            raise StageError(f"Python imports {seen['package']}, and not this build")
        platform = self._runner.variables["TORCH_TPU_PLATFORM"] = seen["platform"]
        if platform == "cpu" and not os.environ.get("TORCH_TPU_PLUGIN"):
            kit.provide_cpu_plugin(self._options.kit, site)
        device = self._ask("-m", "bench.accelerator.machine", "open", jobs_after=1)
        if "platform" not in device:
            raise StageError(f"the {platform} plugin does not work: {device['failure']}")
        if (device["platform"] == "cpu") != (platform == "cpu"):
            raise StageError(
                f"the platform is {platform}, but the plugin's is {device['platform']}"
            )
        return {
            **{fact: seen[fact] for fact in ("platform", "cores", "versions")},
            "name": device["name"],
            "bytes": seen["gpu_bytes"] or device["bytes"],  # the plugin counts only its own share
        }

    def _demo(self) -> None:
        job = ["examples/finetune.py", "--no-dropout"]
        job += _SMALL_DEMO if self.report.machine["platform"] == "cpu" else ()
        self.report.demo = {}
        for device, jobs_after in ((self.report.stock_device, _SHARES_FOR_OUR_DEMO), ("tpu", 0)):
            variables = {} if device == "tpu" else _WITHOUT_US
            self.report.demo[device] = self._ask(
                *job, "--device", device, "--save", variables=variables, jobs_after=jobs_after
            )
            self._save()

    def _selftest(self) -> None:
        seconds = f"{_SELFTEST_SHARE * self._runner.seconds_left():.0f}"
        self.report.selftest = {}
        self.report.selftest = self._ask(
            "-m", "torchtpu", "selftest", "--timeout", seconds, "--output"
        )

    def _benchmark(self, part: tuple[str, ...]) -> None:
        eager, inductor, twin = self.report.peers
        contenders = {
            "fused": verdicts.OURS,
            "eager": eager,
            "jax": twin,
            "inductor": inductor,
            "compiled": "ours:compiled",
        }
        jobs = [
            (workload, contenders[choice])
            for workload in part
            for choice in self._options.contenders
            if workload in self._options.workloads
        ]
        for done, (workload, contender) in enumerate(jobs, 1):
            figures = self._time(workload, contender, jobs_after=len(jobs) - done)
            self.report.workloads[workload][contender] = figures
            self._save()
            words = f"{1e3 * figures['seconds']:.4g} ms" if "seconds" in figures else "failed"
            print(f"{workload} on {contender}: {words}", flush=True)

    def _time(self, workload: str, contender: str, jobs_after: int) -> Figures:
        machine = self.report.machine
        gibibytes = self._options.memory or machine["bytes"] / 2**30
        is_small = machine["platform"] == "cpu"
        chosen = sizes.small(workload) if is_small else sizes.filling(workload, gibibytes)
        if self.report.sizes.get(workload) != chosen:  # earlier figures would not be comparable
            self.report.sizes[workload], self.report.workloads[workload] = chosen, {}
        job = {
            "name": workload,
            "contender": contender,
            "platform": machine["platform"],
            "sizes": chosen,
        }
        variables = {} if contender.startswith("ours:") else _WITHOUT_US
        arguments = ("-m", "bench.accelerator.contender", json.dumps(job))
        return self._ask(*arguments, variables=variables, jobs_after=jobs_after)
