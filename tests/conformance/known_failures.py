"""Every check that is known to fail, with its cause. One that passes fails the run."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Known:
    """Each field is a list of names with spaces between, or "*" for all."""

    entries: str
    dtypes: str
    checks: str
    cause: str
    database: str = "ops"


KNOWN_FAILURES = (
    Known("chalf", "*", "fallback", "XLA has no complex32, so the CPU converts."),
    Known(
        "narrow_copy",
        "float32",
        "errors",
        "For a bad `dim` we raise IndexError, where the CPU trips an internal RuntimeError.",
    ),
    Known("addbmm", "*", "inplace", "The CPU resizes a self that is too small; we raise an error."),
    Known(
        "kthvalue mode msort sort topk",
        "bfloat16",
        "grad",
        "PyTorch promises no order among the samples' ties, so another gets the gradient.",
    ),
    Known(
        "nn.functional.poisson_nll_loss",
        "int64",
        "forward noncontiguous",
        "One sample's float32 terms nearly cancel, and their sum in another order is 1.2e-5 off.",
    ),
    Known(
        "matrix_exp",
        "bfloat16 float16",
        "forward noncontiguous grad",
        "The CPU gives NaN for half types. Here they are computed in float32.",
    ),
    Known(
        "linalg.lstsq linalg.lstsq.grad_oriented",
        "*",
        "strides",
        "The CPU's solution is a slice of LAPACK's workspace. Here it has no gaps.",
    ),
)


def known_cause(database, entry, dtype, check):
    for known in KNOWN_FAILURES:
        fields = (known.entries, entry), (known.dtypes, dtype), (known.checks, check)
        if known.database == database and all(
            names == "*" or name in names.split() for names, name in fields
        ):
            return known.cause
    return None
