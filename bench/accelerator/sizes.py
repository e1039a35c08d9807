"""The workloads' sizes, for the CPU and for a device of 16 to 80 GiB.

A device is filled by the batch. Depth would spend a stage's time on compiling, and width on
drawing weights on the host.
"""

Sizes = dict[str, int]

WORKLOADS = (
    *("adds", "mlp", "chain", "transformer", "cnn", "resnet", "llama", "bert", "decode"),
    *("experts", "vit", "depthwise", "unet", "lstm"),
)

# Each part starts with a quick workload, whose spare time goes to the others.
PARTS = {
    "bench-1": ("adds", "bert", "transformer"),
    "bench-2": ("mlp", "cnn", "llama"),
    "bench-3": ("chain", "decode", "resnet"),
    "bench-4": ("lstm", "vit", "experts"),
    "bench-5": ("unet", "depthwise"),
}

# These measure the host's work for each op, so they keep their sizes.
UNSCALED = ("adds", "mlp")

_GIBIBYTES_A_UNIT = 15  # a device shows a little less than its name says
_MAX_UNITS = 5


def small(name: str) -> Sizes:
    table: dict[str, Sizes] = {
        "chain": {"size": 1024},
        "transformer": {"layers": 1, "batch": 2},
        "cnn": {"batch": 8},
        "resnet": {"batch": 8},
        "llama": {"layers": 1, "batch": 1, "length": 64},
        "bert": {"layers": 1},
        "decode": {"layers": 1, "batch": 2},
        "experts": {"layers": 1, "batch": 1},
        "vit": {"layers": 1, "batch": 2},
        "depthwise": {"batch": 8, "side": 32},
        "unet": {"batch": 2, "side": 16},
        "lstm": {"layers": 1, "batch": 2},
    }
    return {} if name in UNSCALED else table[name]


def filling(name: str, gibibytes: float) -> Sizes:
    """Eager tensors take a fifth to a half of the memory, and none has 2**31 elements.

    XLA gets only part of a GPU, and needs room there to try out its kernels.
    """
    units = min(max(int(gibibytes / _GIBIBYTES_A_UNIT), 1), _MAX_UNITS)
    table: dict[str, Sizes] = {
        "chain": {"size": 4096, "repeats": 12 * units},
        "transformer": {"layers": 4, "width": 1024, "length": 512, "batch": 28 * units},
        "cnn": {"side": 128, "batch": 768 * units},
        "resnet": {"side": 224, "batch": 256 * units},
        "llama": {
            "layers": 4,
            "width": 2048,
            "vocabulary": 32000,
            "length": 1024,
            "batch": 5 * units,
        },
        "bert": {"layers": 4, "batch": 896 * units},
        "decode": {"layers": 8, "batch": 1536 * units},
        "experts": {"layers": 2, "width": 1024, "length": 512, "batch": 28 * units},
        "vit": {"layers": 4, "width": 768, "side": 128, "batch": 72 * units},
        "depthwise": {"side": 224, "batch": 128 * units},
        "unet": {"side": 128, "batch": 128 * units},
        "lstm": {"width": 1024, "length": 128, "batch": 384 * units},
    }
    return {} if name in UNSCALED else table[name]
