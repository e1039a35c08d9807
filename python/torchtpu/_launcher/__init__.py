"""`torchtpu serve`: installs vLLM or SGLang on first use, and starts its server on the device."""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

from torchtpu._launcher import environments
from torchtpu._launcher.engines import ENGINES, TORCH_SERIES

_OWN_OPTIONS = {"--engine", "--install-dir", "--install-only"}
# With one of these the job may span hosts, whose workers must reach each other.
_SEVERAL_HOSTS = {"--nnodes", "--data-parallel-address", "--config"}
_ON_ONE_HOST = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_DEFAULTS = {
    "TORCH_TPU_PLATFORM": "auto",  # the engines never name the device
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    command = commands.add_parser(
        "serve",
        help="serve a model with vLLM or SGLang, which it installs on first use",
        usage="torchtpu serve [--engine ENGINE] [--install-dir FOLDER] MODEL [OPTIONS]",
        description="The server listens on 127.0.0.1 unless the engine's --host says otherwise.",
    )
    command.add_argument("--engine", choices=ENGINES, default="vllm")
    command.add_argument(
        "--install-dir",
        metavar="FOLDER",
        type=Path,
        help="where engines are installed (default: ~/.cache/torch_tpu/engines)",
    )
    command.add_argument("--install-only", action="store_true", help="start no server")
    command.add_argument(
        "words",
        metavar="MODEL [OPTIONS]",
        nargs=argparse.REMAINDER,
        help="a name on the Hugging Face hub or a folder, and then the engine's own options",
    )
    command.set_defaults(run=_serve)


def _serve(engine: str, install_dir: Path | None, install_only: bool, words: list[str]) -> int:
    given = {word.partition("=")[0].replace("_", "-") for word in words}
    if misplaced := given & _OWN_OPTIONS:
        raise ValueError(f"put {min(misplaced)} before the model: what follows it is the engine's")
    if not words and not install_only:
        raise ValueError("name a model, as in: torchtpu serve HuggingFaceTB/SmolLM2-135M-Instruct")
    python = _python_with(engine, install_dir)
    if install_only:
        print(python)
        return 0

    host = [] if "--host" in given else ["--host=127.0.0.1"]
    # -P keeps the working folder's files from hiding the engine's modules.
    command = [str(python), "-P", "-m", *ENGINES[engine].server, *words, *host]
    variables = _DEFAULTS | ({} if given & _SEVERAL_HOSTS else _ON_ONE_HOST) | dict(os.environ)
    variables["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])
    _say(f"starting {' '.join(command)}")
    os.execve(python, command, variables)


def _python_with(engine: str, install_dir: Path | None) -> Path:
    found = importlib.util.find_spec(engine)
    if found and found.origin:  # a mere folder of that name has none
        return Path(sys.executable)
    version = importlib.metadata.version("torch")
    if not version.startswith(f"{TORCH_SERIES}."):
        raise RuntimeError(
            f"{engine} is built for PyTorch {TORCH_SERIES}, and this environment has {version}. "
            f"Run: pip install 'torch=={TORCH_SERIES}.*'"
        )
    parent = install_dir.absolute() if install_dir else _default_install_dir()
    # Each environment of the user's needs its own.
    folder = parent / f"{engine}-{hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:8]}"
    return environments.install(folder, ENGINES[engine].recipe, _say)


def _default_install_dir() -> Path:
    from torch_tpu._startup import _settings

    # The disk cache is there too, and refuses a folder that others can write.
    _settings.user_cache_folder().mkdir(0o700, parents=True, exist_ok=True)
    return _settings.user_cache_folder() / "engines"


def _say(text: str) -> None:
    print(f"torchtpu: {text}", file=sys.stderr, flush=True)
