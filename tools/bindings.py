"""Writes Python's view of the core's structs, enums and functions, from the headers in include/."""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import pycparser

ROOT = Path(__file__).parents[1]
TARGET = ROOT / "python/torch_tpu/_core/header.py"
HEADERS = ("torchtpu.h", "torchtpu_check.h", "torchtpu_distributed.h")
SCALARS = {
    **{name: f"c.c_{name}" for name in ("bool", "char", "double", "int", "size_t")},
    "int64_t": "c.c_int64",
    "uint64_t": "c.c_uint64",
    "unsigned": "c.c_uint",
    "void": "None",
}
PREAMBLE = '''\
"""The core's interface for ctypes. `make format` writes this file from include/, so edit that."""

import ctypes as c
import enum
from typing import Any
'''


def parse() -> Any:
    """The standard headers are left out, since pycparser cannot read them."""
    text = "".join((ROOT / "include" / name).read_text() for name in HEADERS)
    names = "".join(f"typedef int {name};" for name in ("bool", "int64_t", "uint64_t", "size_t"))
    source = names + "\n" + re.sub(r"(?m)^#include.*", "", text)
    command = ["cc", "-E", "-P", "-D__attribute__(x)=", "-"]
    done = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True)
    return pycparser.CParser().parse(done.stdout)


def kind_of(node: Any) -> str:
    return type(node).__name__


class Writer:
    def __init__(self) -> None:
        self.types = dict(SCALARS)  # C's name, and Python's expression for it
        self.constants: dict[str, int] = {}

    def type_of(self, node: Any) -> str:
        if kind_of(node) == "ArrayDecl":
            return f"{self.type_of(node.type)} * {self.value_of(node.dim)}"
        if kind_of(node) == "TypeDecl":
            return self.types.get(getattr(node.type, "names", [""])[0], "None")
        if kind_of(node.type) == "FuncDecl":
            return f"c.CFUNCTYPE({', '.join(self.signature_of(node.type))})"
        pointed = self.type_of(node.type)
        if pointed == "c.c_char" and "const" in node.type.quals:
            return "c.c_char_p"
        # Text that is not const must be freed, so Python needs its address.
        return "c.c_void_p" if pointed in ("None", "c.c_char") else f"c.POINTER({pointed})"

    def signature_of(self, function: Any) -> list[str]:
        parameters = [self.type_of(parameter.type) for parameter in function.args.params]
        return [self.type_of(function.type), *(each for each in parameters if each != "None")]

    def value_of(self, node: Any) -> int:
        return self.constants[node.name] if kind_of(node) == "ID" else int(node.value, 0)

    def enum(self, name: str | None, node: Any) -> Iterator[str]:
        members, value = {}, -1
        for member in node.values.enumerators:
            value = self.value_of(member.value) if member.value else value + 1
            self.constants[member.name] = members[member.name] = value
        if name is None:
            yield from (f"{member} = {value}" for member, value in members.items())
            return
        self.types[name] = "c.c_int"
        members = {key: value for key, value in members.items() if not key.endswith("_COUNT")}
        words = zip(*(member.split("_") for member in members), strict=False)
        start = sum(len(each[0]) + 1 for each in takewhile(lambda x: len(set(x)) == 1, words))
        yield f"class {name}(enum.IntEnum):"
        yield from (f"    {member[start:]} = {value}" for member, value in members.items())

    def typedef(self, name: str, node: Any) -> Iterator[str]:
        if kind_of(node) == "PtrDecl":
            yield f"{name} = {self.type_of(node)}"
        elif kind_of(node.type) == "Enum":
            yield from self.enum(name, node.type)
            return
        elif (fields := getattr(node.type, "decls", None)) and all(x.name for x in fields):
            yield f"class {name}(c.Structure):"
            listed = "".join(f'("{x.name}", {self.type_of(x.type)}),' for x in fields)
            yield f"    _fields_ = ({listed})"
        else:  # it is opaque, or has a union; Python only passes pointers to those
            return
        self.types[name] = name

    def module(self, unit: Any) -> Iterator[str]:
        yield PREAMBLE
        functions = []
        for node in unit.ext:
            if kind_of(node) == "Typedef":
                yield from self.typedef(node.name, node.type)
            elif kind_of(node.type) == "Enum":
                yield from self.enum(None, node.type)
            else:
                listed = self.signature_of(node.type)
                functions.append(f'"{node.name}": [{", ".join(listed)}],')
        yield "\n# The result's type, and then those of the arguments."
        yield f"FUNCTIONS: dict[str, list[Any]] = {{{''.join(functions)}}}"


def generate() -> str:
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(TARGET)]
    text = "\n".join(Writer().module(parse()))
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.bindings", description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the file is out of date")
    if not parser.parse_args().check:
        TARGET.write_text(generate())
    elif TARGET.read_text() != generate():
        sys.exit(f"{TARGET.relative_to(ROOT)} does not match include/. Run `make format`.")


if __name__ == "__main__":
    main()
