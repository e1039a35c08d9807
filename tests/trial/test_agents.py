"""`torchtpu mcp`, driven by the SDK's own client over stdio."""

import os
import subprocess
import sys

import anyio
import mcp
import pytest
from mcp.types import ElicitResult

from tests.trial.conftest import MLP
from torch_tpu._startup import _platform
from torchtpu._agents import confined, subjects

SUBJECTS = """
import jax, torch
from jax.experimental import pallas
from torch_tpu.pallas import custom_jax_kernel

def double(x, out):
    out[...] = 2 * x[...]

@custom_jax_kernel
def kernel(x):
    return pallas.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

reference, wrong = lambda x: 2 * x, lambda x: 3 * x
make_model = lambda: torch.nn.Linear(128, 128)
make_inputs = lambda batch=1, length=8: torch.randn(batch, length, 128)
"""
RUNNING_TOOLS = {
    "check_script": {"script": "train.py", "targets": ["v6e-1"], "shapes_only": True},
    "run_pilot": {"script": "train.py", "criteria": "strict.toml", "steps": 3},
    "tune_inference": {"file": "train.py", "target": "v6e-1"},
    "check_kernel": {"file": "train.py", "target": "v6e-1"},
}


def converse(root, answer, talk, mode="auto"):
    """Gives the questions that the person was asked."""
    questions = []

    async def person(_context, request):
        questions.append(request.message)
        return answer

    async def session():
        words = ["-m", "torchtpu", "mcp", "--root", str(root)]
        server = mcp.StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ))
        async with mcp.Client(server, elicitation_callback=answer and person, mode=mode) as client:
            await talk(client)

    anyio.run(session)
    return questions


YES = ElicitResult(action="accept", content={"approve": True})


def test_a_client_drives_every_tool(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nopen(sys.argv[-1] + '.ran', 'w')\n" + MLP)
    (tmp_path / "subjects.py").write_text(SUBJECTS)
    (tmp_path / "strict.toml").write_text("[memory]\nmax_gib = 1e-6")
    called = set()

    async def talk(client):
        async def call(tool, **arguments):
            result = await client.call_tool(tool, RUNNING_TOOLS.get(tool, {}) | arguments)
            assert not result.is_error, result.content
            called.add(tool)
            return result.structured_content

        assert "No problem found" in (await call("setup_status"))["result"]
        best, *_ = (await call("search_manual", query='FlexAttention: "score_mod" (masks'))[
            "result"
        ]
        assert (best["page"], best["heading"]) == ("kernels.md", "FlexAttention")
        assert (await call("check_script", arguments=["a; b"]))["fits"]
        assert (await call("run_pilot"))["verdict"] == "no-go"
        tuned = await call(
            "tune_inference",
            file="subjects.py",
            batches=[1, 16],
            lengths=[5, 7, 30],
            dtypes=["bfloat16"],
        )
        assert (tuned["best"]["batch"], tuned["buckets"]) == (16, [8, 32])
        kernel = await call("check_kernel", file="subjects.py")
        assert kernel["matches"] and kernel["is_mosaic"] and kernel["is_lower_bound"]
        assert kernel["compiles"] is (True if _platform.find_libtpu() else None)
        assert not (await call("check_kernel", file="subjects.py", reference="wrong"))["matches"]
        assert called == {tool.name for tool in (await client.list_tools()).tools}
        (message,) = (await client.get_prompt("torchtpu-kernels")).messages
        assert "check_kernel" in message.content.text

    questions = converse(tmp_path, YES, talk)
    assert len(questions) == 5 and questions[0].endswith("train.py 'a; b'")
    assert (tmp_path / "a; b.ran").exists()


@pytest.mark.parametrize(
    ("answer", "mode"),
    [
        (ElicitResult(action="decline"), "auto"),
        (ElicitResult(action="accept", content={"approve": False}), "legacy"),
        (None, "auto"),
    ],
    ids=["declined", "unticked", "nobody to ask"],
)
def test_without_approval_nothing_runs(answer, mode, tmp_path):
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    (tmp_path / "strict.toml").touch()

    async def talk(client):
        for tool, arguments in RUNNING_TOOLS.items():
            try:
                claimed = arguments | {"approval": {"approve": True}}
                assert (await client.call_tool(tool, claimed)).is_error
            except mcp.MCPError as error:
                assert answer is None and "elicitation" in str(error)

    assert len(converse(tmp_path, answer, talk, mode)) == (4 if answer else 0)
    assert not (tmp_path / "ran").exists()


def test_it_stays_in_its_folder(tmp_path):
    (root := tmp_path / "project").mkdir()
    (tmp_path / "other.py").write_text("open('ran', 'w')")
    (root / "link.py").symlink_to(tmp_path / "other.py")
    (root / "train.py").write_text("open('../escaped', 'w')")

    async def talk(client):
        for script in ("../other.py", "link.py", str(tmp_path / "other.py")):
            result = await client.call_tool(
                "check_script", {"script": script, "targets": ["v6e-1"]}
            )
            assert result.is_error and "is outside" in result.content[0].text
        if confined.landlock_version():
            result = await client.call_tool("check_script", RUNNING_TOOLS["check_script"])
            assert "PermissionError" in result.content[0].text

    converse(root, YES, talk)
    assert not (root / "ran").exists() and not (tmp_path / "escaped").exists()


def test_buckets_pad_as_little_as_they_can():
    assert subjects.buckets_for([8] * 9 + [60, 64, 500], 2) == [64, 504]
    assert subjects.buckets_for([8] * 9 + [60, 64, 500], 5) == [8, 64, 504]


def test_skill_files_are_written_once(tmp_path):
    command = [sys.executable, "-m", "torchtpu", "mcp", "--write-skills", tmp_path]
    subprocess.run(command, check=True)
    skills = sorted(tmp_path.glob("*/SKILL.md"))
    assert len(skills) == 5
    skills[0].write_text("mine")
    subprocess.run(command, check=True)
    assert skills[0].read_text() == "mine"
