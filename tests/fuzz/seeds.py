"""Well-formed inputs for each fuzzer to start from."""

import hashlib
import struct
from pathlib import Path

from torch_tpu._ops import _splices


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    """Protobuf, from pairs of a field's number and an int or bytes."""
    return b"".join(
        varint(field << 3) + varint(value)
        if isinstance(value, int)
        else varint(field << 3 | 2) + varint(len(value)) + value
        for field, value in fields
    )


def instruction(opcode, *more, operands=(), callees=(), element_type=4, sizes=()):
    shape = message((2, element_type), *((3, size) for size in sizes))
    links = [(36, each) for each in operands] + [(38, each) for each in callees]
    return [(2, opcode), (3, shape), *links, *more]


def module(*computations):
    """An HloModuleProtoWithConfig. Ids count from 1, and the last of each list is its root."""
    encoded = (
        message(
            *((2, message((35, i), *fields)) for i, fields in enumerate(each, 1)),
            (5, number),
            (6, len(each)),
        )
        for number, each in enumerate(computations, 1)
    )
    schedule = message((1, message((1, len(computations)), (2, message((1, 1), (1, 2), (1, 3))))))
    return message(
        (1, message(*((3, each) for each in encoded), (6, len(computations)), (7, schedule)))
    )


def replies():
    def constant(value):
        return instruction(b"constant", (8, message((4, value))))

    counter = [instruction(b"parameter"), instruction(b"get-tuple-element", operands=[1])]
    body = [
        *counter,
        constant(1),
        instruction(b"add", operands=[2, 3]),
        instruction(b"tuple", operands=[4]),
    ]
    test = [
        *counter,
        constant(9),
        instruction(b"compare", (63, b"LT"), operands=[2, 3], element_type=1),
    ]
    loop = [
        constant(0),
        instruction(b"tuple", operands=[1]),
        instruction(b"while", operands=[2], callees=[1, 2]),
    ]
    yield module(body, test, loop)

    image = instruction(b"parameter", element_type=11, sizes=[8, 16, 128])
    window, axes = message((1, message((1, 3), (2, 1), (3, 1)))), message((3, 2), (11, 1), (12, 1))
    product = instruction(b"convolution", (15, window), (16, axes), operands=[1, 1], sizes=[8, 16])
    fusion = instruction(b"fusion", (43, b'"estimated_cycles":"900"'), operands=[1], callees=[1])
    start = instruction(b"all-gather-start", operands=[1])
    yield module([image, product], [image, start, fusion, instruction(b"async-done", operands=[2])])


def entries():
    header = b"TORCHTPU" + struct.pack("<Q32sQ", 1, bytes(32), 4) + hashlib.sha256(b"code").digest()
    return [header + b"code", struct.pack("<Q", 92) + header + b"code", b"0" * 64 + b".ttx"]


SLICE = b"module @torchtpu attributes {mhlo.num_replicas = 2 : i32}"
KERNEL = _splices.section("kernel_a", '"func.func"() <{sym_name = "kernel_a"}> ({})\n').encode()

SEEDS = {
    "entry": entries(),
    "model": [(Path(__file__).parent.parent / "data/version1.ttm").read_bytes()],
    "target": [b"v6e-8", b" V5litepod-256\r\n", SLICE],
    "reply": list(replies()),
    "splices": [b"module {\n" + 2 * KERNEL + b"}\n"],
    "settings": [
        b"2,2,1",
        b"2x2",
        b"1.5 GiB",
        b"a:1,b:2,c:3,d:4",
        b"gs://bucket/x",
        b"cuts,compiles",
        b"4",
    ],
}
