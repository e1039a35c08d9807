"""Warns of a loop that keeps compiling."""

import warnings
from collections import Counter

from torch_tpu._core import header
from torch_tpu._reports import _location

TOPICS = header.TT_LOG_OP_CHANGES | header.TT_LOG_PROGRAM_CHANGES | header.TT_LOG_SUSPECTS

# One op at a time, a line that many layers share rightly gets a dozen programs and more.
_MAX_PROGRAMS = {header.TT_LOG_PROGRAM_CHANGES: 12, header.TT_LOG_OP_CHANGES: 32}


class RecompileWarning(UserWarning):
    """One line has needed many programs, each much like the one before."""


_counts: Counter[tuple[str, str]] = Counter()
_warned: set[str] = set()

# A fused program is compiled at a read or a step, long after the op that changed was called.
_suspect_line: str | None = None


def take_event(topic: int, change: str) -> None:
    global _suspect_line
    line = _location.user_location()
    if topic == header.TT_LOG_SUSPECTS:
        _suspect_line = line
        return
    culprit, _suspect_line = _suspect_line or line, None
    place = (
        line,
        change.partition("(")[0] if topic == header.TT_LOG_OP_CHANGES else "",
    )  # which op
    _counts[place] += 1
    if _counts[place] < _MAX_PROGRAMS[topic] or line in _warned:
        return
    _warned.add(line)
    message = (
        f"a loop keeps compiling, {_counts[place]} programs so far. This time {change} "
        f"[{culprit}]. Keep that the same from pass to pass, or pass it as a tensor. "
        "TORCH_TPU_LOG=compiles shows each compile."
    )
    warnings.warn(message, RecompileWarning, stacklevel=1)
