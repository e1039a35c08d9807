"""Guesses from the callers' bytecode what a program does next. A wrong guess must do no harm."""

import dis
import functools
from types import CodeType, FrameType

# A trainer, its optimizer's wrappers and a scaler come to fewer than this.
_MAX_CALLERS = 8


def comes_next(name: str, frame: FrameType | None) -> bool:
    """Whether the frame or a caller goes on to use this attribute, before any loop repeats."""
    for _ in range(_MAX_CALLERS):
        if frame is None:
            break
        answer = _look_ahead(name, frame.f_code, frame.f_lasti)
        if answer is not None:
            return answer
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=256)
def _look_ahead(name: str, code: CodeType, offset: int) -> bool | None:
    """None if the function returns first."""
    for instruction in dis.get_instructions(code):
        if instruction.offset <= offset:
            continue
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval == name:
            return True
        if "BACKWARD" in instruction.opname or instruction.opname == "YIELD_VALUE":
            return False
        if instruction.opname in ("RETURN_VALUE", "RETURN_CONST"):
            break
    return None
