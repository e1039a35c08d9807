"""The environment variables. Each is read when it is needed, so a corrected value takes effect."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from torch_tpu._core import header

_T = TypeVar("_T")

_PLATFORMS = ("auto", "tpu", "cpu", "cuda")
_LOG_TOPICS = ("compiles", "cuts", "fallbacks")
_TRUTH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}

_URL = re.compile(r"[a-z][a-z0-9+]*(::|://)", re.IGNORECASE)
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(?:b|bytes)?", re.IGNORECASE)
_CHIPS = re.compile(
    r"(?:([1-9][0-9]{0,3})\s*[x*\N{MULTIPLICATION SIGN}]?\s*)?"
    r"(?:tpu[\s-]*(?=v))?((?:v|tpu)[0-9][a-z0-9]{0,9})"
)
_CHIP_ALIASES = {"v5litepod": "v5e", "v7": "tpu7x", "v7x": "tpu7x"}

REDIRECTION = "TORCH_TPU_REDIRECT"  # `torchtpu run` tells its children with this where "cuda" leads

MODES = tuple(mode.name.lower() for mode in header.TtMode)
BOUNDINGS = tuple(bounding.name.lower() for bounding in header.TtBounding)
_GOOGLE_MODES = {
    "defer_never_and_launch_blocking": "debug",
    "defer_never": "strict",
    "defer_and_fuse": "fused",
}


def say(message: str) -> None:
    """Tells the user something, on standard error."""
    if sys.stderr is not None:
        sys.stderr.write(f"torchtpu: {message}\n")


def _tidy(text: str) -> str:
    """Drops the blanks, quotes and line ends that .env files and job specs leave in a value."""
    return text.strip(" \t\r\n\"'\N{NO-BREAK SPACE}")


def read(variable: str) -> str:
    return _tidy(os.environ.get(variable, ""))


def _fold(word: str) -> str:
    return re.sub("[-_]", "", word.lower())


def _choose(what: str, word: str, choices: Mapping[str, _T]) -> _T:
    for name, value in choices.items():
        if _fold(name) == _fold(word):
            return value
    raise ValueError(f"{what} cannot be {word!r}. Use one of: {', '.join(choices)}.")


def _choose_name(what: str, word: str, names: tuple[str, ...]) -> str:
    return _choose(what, word, {name: name for name in names})


def _flag(variable: str) -> bool | None:
    word = read(variable)
    return _choose(variable, word, _TRUTH) if word else None


def _path(variable: str) -> Path | None:
    text = read(variable)
    return Path(os.path.expanduser(text)).absolute() if text else None


def parse_mode(word: str, what: str) -> str:
    """One of MODES, from its own name or Google's."""
    return _choose(what, _tidy(word), {name: name for name in MODES} | _GOOGLE_MODES)


def platform() -> str:
    return _choose_name("TORCH_TPU_PLATFORM", read("TORCH_TPU_PLATFORM") or "auto", _PLATFORMS)


def plugin() -> Path | None:
    return _path("TORCH_TPU_PLUGIN")


def libtpu() -> Path | None:
    return _path("TPU_LIBRARY_PATH")


def declared_chips() -> tuple[str, int] | None:
    """The name and number of the machine's chips, where the user gives them."""
    text = read("TORCH_TPU_CHIPS")
    if not text:
        return None
    if not (parts := _CHIPS.fullmatch(text.lower())):
        raise ValueError(
            f"TORCH_TPU_CHIPS cannot be {text!r}. Give the chips' number and name, as in 4 x v6e."
        )
    return _CHIP_ALIASES.get(parts[2], parts[2]), int(parts[1] or 1)


def profile_folder() -> Path | None:
    return _path("TORCH_TPU_PROFILER_OUTPUT_DIR")


def profile_session() -> str:
    return read("TORCH_TPU_XPROF_SESSION_ID")


def names_a_platform() -> bool:
    """Whether the user has said where to run, rightly or wrongly."""
    return any(
        map(read, ("TORCH_TPU_PLATFORM", "TORCH_TPU_PLUGIN", "TORCH_TPU_CHIPS", REDIRECTION))
    )


def eager_mode() -> str:
    if word := read("TORCH_TPU_EAGER_MODE"):
        return parse_mode(word, "TORCH_TPU_EAGER_MODE")
    if _flag("TORCH_TPU_LAUNCH_BLOCKING"):
        return "debug"
    return "strict" if _flag("TORCH_TPU_DEFER_AND_FUSE") is False else "fused"


def bounding() -> str:
    return _choose_name("TORCH_TPU_BOUNDS", read("TORCH_TPU_BOUNDS") or "auto", BOUNDINGS)


def collectives() -> str:
    word = read("TORCH_TPU_COLLECTIVES") or "auto"
    return _choose_name("TORCH_TPU_COLLECTIVES", word, ("auto", "gloo", "stablehlo"))


def check_nans() -> bool:
    return bool(_flag("TORCH_TPU_CHECK_NANS"))


def allows_fallback() -> bool:
    word = read("TORCH_TPU_FALLBACK") or "warn"
    return _choose("TORCH_TPU_FALLBACK", word, {"warn": True, "error": False})


def _choose_names(variable: str, noun: str, names: tuple[str, ...]) -> set[str]:
    words = map(_tidy, re.split(r"[,;\s]+", read(variable)))
    return {_choose_name(f"{noun} in {variable}", word, names) for word in words if word}


def log_topics() -> set[str]:
    return _choose_names("TORCH_TPU_LOG", "A topic", _LOG_TOPICS)


def disabled(optimizations: tuple[str, ...]) -> set[str]:
    return _choose_names("TORCH_TPU_DISABLE", "A name", optimizations)


def dump_folder() -> Path | None:
    return _path("TORCH_TPU_DUMP") if _TRUTH.get(read("TORCH_TPU_DUMP").lower(), True) else None


def cache_place() -> Path | str | None:
    """A folder, a bucket's URL, or None if the disk cache is off."""
    text = read("TORCH_TPU_CACHE_DIR")
    if url := _URL.match(text):
        return url[0].lower() + text[url.end() :]
    is_on = (_TRUTH | {"": True, "none": False}).get(text.lower())
    if is_on is None:
        return _path("TORCH_TPU_CACHE_DIR")
    return user_cache_folder() if is_on else None


def cache_is_shared() -> bool:
    return bool(_flag("TORCH_TPU_CACHE_SHARED"))


def cache_bytes() -> int:
    text = read("TORCH_TPU_CACHE_SIZE") or "2GB"
    if size := _SIZE.fullmatch(text):
        number, prefix, is_binary = size.groups()
        power = "_kmgt".index((prefix or "_").lower())
        count = float(number) * (1024 if is_binary else 1000) ** power
        if count >= 1:
            return round(min(count, 2**62))
    raise ValueError(
        f"TORCH_TPU_CACHE_SIZE cannot be {text!r}. Use a size such as 2GB, 1.5G or 500 MiB. "
        "To have no cache, set TORCH_TPU_CACHE_DIR=off."
    )


def validate() -> None:
    """Raises ValueError for the first variable that has a wrong value."""
    for setting in (
        platform,
        declared_chips,
        eager_mode,
        bounding,
        collectives,
        check_nans,
        allows_fallback,
        log_topics,
        cache_is_shared,
        cache_bytes,
    ):
        setting()


def user_cache_folder() -> Path:
    return (_path("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_tpu"


def whole_number(variable: str) -> int | None:
    """None if it is unset or negative, which is how launchers say that they do not know."""
    text = read(variable)
    if not re.fullmatch(r"(-?[0-9]{1,9})?", text):
        raise ValueError(f"{variable} should be a whole number, not {text!r}.")
    return int(text) if text and int(text) >= 0 else None
