"""The MCP server. A tool that runs the user's code first asks a person, by way of the client."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Elicit, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from torchtpu._agents import SKILLS, confined, manual
from torchtpu._trial import jobs

Report = dict[str, Any]

_READS = ToolAnnotations(read_only_hint=True)
_INSTRUCTIONS = (
    'Tools for running PyTorch on TPUs with torchtpu, whose device is "tpu". None needs '
    "a TPU. Their "
    "TPU figures are estimates: never present them as measurements."
)
_server = MCPServer("torchtpu", instructions=_INSTRUCTIONS, log_level="WARNING")
_root = Path()


class Approval(BaseModel):
    approve: bool = Field(description="Run this code on your machine")


def _inside(name: str) -> str:
    """The file as a path that no command takes for an option."""
    path = (_root / name).resolve()
    if not path.is_relative_to(_root):
        raise ToolError(f"{name} is outside {_root}, the only folder whose files this server uses.")
    if not path.is_file():
        raise ToolError(f"There is no file {name} in {_root}.")
    return str(path)


def _ask(script: str, arguments: Sequence[str] = ()) -> Elicit[Approval]:
    command = shlex.join([_inside(script), *arguments])
    shown = command if command.isprintable() else ascii(command)
    return Elicit(f"Run this code, in the folder {_root}?\n{shown}", Approval)


def _ask_of_script(script: str, arguments: Sequence[str]) -> Elicit[Approval]:
    return _ask(script, arguments)


def _ask_of_file(file: str) -> Elicit[Approval]:
    return _ask(file)


async def _run(approval: Approval, words_for: Callable[[str], Sequence[str]]) -> Report:
    """`words_for` gives Python's arguments, from the path of the result."""
    if not approval.approve:
        raise ToolError("The run was not approved, so nothing was run.")
    with tempfile.TemporaryDirectory(prefix="torchtpu-") as folder:
        result, log = Path(folder, "result"), Path(folder, "output")
        command = [sys.executable, "-P", confined.__file__, *words_for(str(result))]
        with jobs.started(command, log, {"TMPDIR": folder}) as process:
            try:
                while process.poll() is None:
                    await anyio.sleep(0.1)
            finally:
                _interrupt(process)
        if not result.exists():
            raise ToolError(f"It failed:{jobs.last_output(log)}")
        report: Report = json.loads(result.read_text())
    return report


def _interrupt(process: "subprocess.Popen[bytes]") -> None:
    """A cancelled command gets a moment to end its own workers."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(2)
    except subprocess.TimeoutExpired:
        process.kill()


@_server.tool(annotations=_READS)
async def setup_status() -> str:
    """Versions, platform, device and cache, and what is wrong with the set-up. Start here."""
    command = [sys.executable, "-P", "-m", "torchtpu", "info"]
    ended = await anyio.run_process(command, stdin=subprocess.DEVNULL, check=False)
    return ended.stdout.decode(errors="replace")


@_server.tool(annotations=_READS)
def search_manual(query: str, limit: PositiveInt = 4) -> list[dict[str, str]]:
    """The sections of torchtpu's manual that best match some words, or an error message."""
    return manual.search(query, limit)


@_server.tool()
async def check_script(
    approval: Annotated[Approval, Resolve(_ask_of_script)],
    script: str,
    targets: list[str],
    arguments: Sequence[str] = (),
    shapes_only: bool = False,
    prices: Sequence[str] = (),
    timeout_seconds: PositiveFloat = 600,
) -> Report:
    """Runs a few steps of an unchanged script, also one for CUDA, and estimates them for TPUs such
    as "v6e-8". Reports fit, step time, costly layers, fallbacks, recompiles, host reads and advice,
    with their lines. A chip such as "v6e" ranks its sizes, with `prices` such as "v6e=2.7" for a
    chip and an hour. `shapes_only` runs without data, for a model larger than this machine."""
    options = [
        f"--target={','.join(targets)}",
        f"--timeout={timeout_seconds}",
        *(f"--price={price}" for price in prices),
        *["--shapes-only"] * shapes_only,
    ]
    return await _run(
        approval,
        lambda out: [
            "-m",
            "torchtpu",
            "check",
            *options,
            f"--json={out}",
            _inside(script),
            *arguments,
        ],
    )


@_server.tool()
async def run_pilot(
    approval: Annotated[Approval, Resolve(_ask_of_script)],
    script: str,
    arguments: Sequence[str] = (),
    criteria: str | None = None,
    steps: PositiveInt = 20,
    timeout_seconds: PositiveFloat = 600,
) -> Report:
    """Evaluates a migration against a TOML file of criteria, and ends in go, no-go or wait. It
    names the first op whose result differs from the baseline's, so it also diagnoses wrong
    numbers."""
    options = [f"--steps={steps}", f"--timeout={timeout_seconds}"]
    options += [f"--criteria={_inside(criteria)}"] if criteria else []
    return await _run(
        approval,
        lambda out: [
            "-m",
            "torchtpu",
            "pilot",
            *options,
            f"--json={out}",
            _inside(script),
            *arguments,
        ],
    )


async def _study(approval: Approval, tool: str, **arguments: object) -> Report:
    worker = f"{__package__}.subjects"
    return await _run(approval, lambda out: ["-m", worker, tool, json.dumps(arguments), out])


@_server.tool()
async def tune_inference(
    approval: Annotated[Approval, Resolve(_ask_of_file)],
    file: str,
    target: str,
    batches: Sequence[PositiveInt] = (1, 8, 64),
    lengths: Sequence[PositiveInt] = (),
    dtypes: Sequence[Literal["float32", "bfloat16"]] = ("bfloat16", "float32"),
    most_buckets: PositiveInt = 4,
    most_seconds: PositiveFloat | None = None,
) -> Report:
    """Chooses the batch and dtype with the best estimated throughput within a latency, and buckets
    for a sample of request `lengths`. The file defines make_model(), and make_inputs(batch, length)
    with the model's arguments on the CPU."""
    sizes = {"batches": batches, "lengths": lengths, "most_buckets": most_buckets}
    return await _study(
        approval,
        "tune_inference",
        file=_inside(file),
        target=target,
        dtypes=dtypes,
        most_seconds=most_seconds,
        **sizes,
    )


@_server.tool()
async def check_kernel(
    approval: Annotated[Approval, Resolve(_ask_of_file)],
    file: str,
    target: str,
    kernel: str = "kernel",
    reference: str = "reference",
    inputs: str = "make_inputs",
) -> Report:
    """Compares a custom_jax_kernel with a PyTorch reference on the CPU, and compiles it for a TPU.
    The three names are functions of the file. `inputs` gives the arguments of both, on the CPU."""
    names = {"kernel": kernel, "reference": reference, "inputs": inputs}
    return await _study(approval, "check_kernel", file=_inside(file), target=target, **names)


def _add_prompt(skill: Path) -> None:
    _, heading, text = skill.read_text(encoding="utf-8").split("---\n", 2)
    description = heading.partition("description: ")[2].strip()
    _server.prompt(skill.parent.name, description=description)(lambda: text.strip())


def build(root: Path) -> MCPServer:
    global _root
    os.chdir(_root := root)
    for skill in sorted(SKILLS.glob("*/SKILL.md")):
        _add_prompt(skill)
    return _server
