"""Writes random programs as Python source, running them on the CPU as it goes.

A program must have exactly one right answer. So it computes only on small whole numbers, which
every dtype holds exactly, though it moves any bits. It never writes through a view that overlaps
itself or its source, and never reads what was not written.
"""

import math
import random

import torch

_SHAPES = (
    (),
    (1,),
    (6,),
    (12,),
    (2, 3),
    (3, 4),
    (4, 1),
    (4, 4),
    (2, 3, 2),
    (2, 1, 4),
    (2, 2, 2, 3),
)
_DTYPES = (
    *(torch.float32,) * 4,
    *(torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool),
    *(torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex64),
)
_LARGEST_VALUE = 100
_MAX_ELEMENTS = 200
_MAX_READS = 2

PRELUDE = '''\
import torch

def make(shape, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    real, imag = torch.randint(1, 10, (2, *shape), generator=generator)
    values = real + 1j * imag if dtype.is_complex else real > 4 if dtype == torch.bool else real
    return values.to(dtype, copy=True).to(device)

def noise(shape, dtype, seed):
    """Bytes that make NaNs, infinities and subnormal numbers, read as any type."""
    generator = torch.Generator().manual_seed(seed)
    picks = torch.randint(6, (torch.Size(shape).numel() * dtype.itemsize,), generator=generator)
    bits = torch.tensor([0x00, 0x01, 0x7C, 0x7F, 0x81, 0xFF], dtype=torch.uint8)[picks]
    return bits.view(dtype).view(shape).to(device)

def read(tensor):
    reads.append(tensor.to("cpu", copy=True))

reads = []
'''
_COMPILED_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


def new_scope(device):
    scope = {"device": device}
    exec(_COMPILED_PRELUDE, scope)
    return scope


def tensors_of(scope):
    return {name: value for name, value in scope.items() if isinstance(value, torch.Tensor)}


def generate(seed):
    """Returns the program's lines."""
    return _Writer(seed).write()


class _Unsuitable(Exception):
    """The statement would have more than one right answer."""


def _require(condition):
    if not condition:
        raise _Unsuitable


def _is_tame(tensor):
    """Whether all are small whole numbers. XLA may drop the sign of a zero, so none has one."""
    tensor = tensor.resolve_conj().resolve_neg()
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
    is_whole = (values.abs() <= _LARGEST_VALUE) & (values == values.round())
    return bool((is_whole & ~((values == 0) & values.signbit())).all())


def _addresses(tensor):
    """Of each byte of each element."""
    size = tensor.element_size()
    storage = tensor.untyped_storage()
    starts = torch.arange(storage.nbytes() // size).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )
    return (
        (storage.data_ptr() + starts.reshape(-1, 1) * size + torch.arange(size)).flatten().tolist()
    )


class _Writer:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._lines = []
        self._scope = new_scope("cpu")
        self._computed = []  # the tensors whose values the current statement does arithmetic on

    def write(self):
        kinds = {
            self._create: 2,
            self._view: 12,
            self._strided_view: 3,
            self._typed_view: 4,
            self._move: 3,
            self._compute: 5,
            self._overwrite: 7,
            self._update: 8,
            self._feed_back: 4,
            self._walk: 2,
            self._resize: 1,
            self._rebind: 1,
            self._read: 2,
            self._delete: 2,
        }
        self._try(self._create)
        length = self._random.randint(6, 18)
        while len(self._lines) < length:
            self._try(*self._random.choices(list(kinds), list(kinds.values())))
        return self._lines

    def _try(self, kind):
        """Keeps the statement if it is suitable, and PyTorch accepts it."""
        self._computed = []
        try:
            line = kind()
        except _Unsuitable:
            return
        try:
            exec(line, self._scope)
            tensors = tensors_of(self._scope)
            _require(all(tensor.numel() <= _MAX_ELEMENTS for tensor in tensors.values()))
            _require(all(_is_tame(tensors[name]) for name in self._computed))
            self._lines.append(line)
        except (_Unsuitable, RuntimeError, IndexError, TypeError):
            self._scope = new_scope("cpu")
            exec("\n".join(self._lines), self._scope)

    # Choices

    def _one_of(self, *choices):
        return self._random.choice(choices)

    def _new_name(self):
        return f"t{len(self._lines)}"

    def _pick(self):
        """A tensor and its name. Later ones are likelier, which makes chains of views."""
        tensors = list(tensors_of(self._scope).items())
        return self._random.choices(tensors, range(1, len(tensors) + 1))[0]

    def _axis(self, tensor):
        _require(tensor.dim() > 0)
        return self._random.randrange(tensor.dim())

    def _subscript(self, tensor):
        def item(size):
            start = self._random.randrange(max(size, 1))
            stop = self._random.randint(start + (self._random.random() > 0.03), size + 1)
            return self._one_of(":", f"{start}", f"{start}:{stop}", f"{start % 2}::2", "None, :")

        return ", ".join(map(item, tensor.shape)) or "None"

    def _factors(self, count):
        shape = []
        while count > 1 and len(shape) < 3:
            shape.append(self._one_of(*(n for n in range(1, count + 1) if count % n == 0)))
            count //= shape[-1]
        return (*shape, count)

    def _indices(self, size):
        _require(size > 0)
        chosen = self._random.sample(range(size), self._random.randint(1, min(size, 3)))
        return f"torch.tensor({chosen}, device=device)"

    def _geometry_within(self, tensor, shape):
        """The arguments of an as_strided that stays in the tensor's storage."""
        strides = [self._one_of(0, 1, 1, 2, 3, 4, 5, 6) for _ in shape]
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        room = tensor.untyped_storage().nbytes() // tensor.element_size() - reach
        _require(room > 0)
        return shape, strides, self._random.randrange(room)

    def _computes_on(self, *names):
        _require(all(_is_tame(self._scope[name]) for name in names if name in self._scope))
        self._computed += names

    def _moves(self, name):
        tensor = self._scope[name]
        if tensor.is_conj() or tensor.is_neg():  # Resolving either is arithmetic.
            self._computes_on(name)

    def _make(self, shape, dtype):
        return f"make({tuple(shape)}, {dtype}, {self._random.randrange(1000)})"

    def _target(self):
        name, tensor = self._pick()
        addresses = _addresses(tensor)
        _require(len(set(addresses)) == len(addresses))
        self._moves(name)
        return name, tensor

    def _source_for(self, target):
        """Something that broadcasts to the target: one of the tensors, if any fits."""
        fitting = [
            (name, tensor)
            for name, tensor in tensors_of(self._scope).items()
            if tensor.dim() <= target.dim()
            and all(
                a in (1, b) for a, b in zip(tensor.shape[::-1], target.shape[::-1], strict=False)
            )
        ]
        name, source = self._one_of(*fitting)
        if source is target and self._random.random() < 0.8:
            shape = [self._one_of(size, size, 1) for size in target.shape]
            return self._make(shape[self._random.randint(0, len(shape)) // 2 :], target.dtype), None
        overlaps = source is not target and set(_addresses(source)) & set(_addresses(target))
        return f"{name}.clone()" if overlaps else name, name

    def _converts(self, name, dtype):
        self._computes_on(name)
        source = self._scope[name]
        if dtype == torch.uint8 and (source.is_floating_point() or source.is_complex()):
            _require((source.real >= 0).all())

    # Statements

    def _create(self):
        shape, dtype = self._one_of(*_SHAPES), self._one_of(*_DTYPES)
        filled = f"torch.full({shape}, {self._random.randint(0, 9)}, dtype={dtype}, device=device)"
        choices = [filled, *[self._make(shape, dtype)] * 4]
        if dtype != torch.bool:
            choices.append(self._make(shape, dtype).replace("make", "noise"))
        return f"{self._new_name()} = {self._one_of(*choices)}"

    def _view(self):
        name, tensor = self._pick()
        order = self._random.sample(range(tensor.dim()), tensor.dim())
        wider = [self._one_of(1, 3) if size == 1 else size for size in (1, *tensor.shape)]
        view = self._one_of(
            lambda: f"[{self._subscript(tensor)}]",
            lambda: f"[{self._subscript(tensor)}]",
            lambda: f".permute({order})",
            lambda: f".view({self._factors(tensor.numel())})",
            lambda: f".expand({wider})",
            lambda: f".diagonal({self._one_of(-1, 0, 1)}, {self._axis(tensor)}, -1)",
            lambda: f".unfold({self._axis(tensor)}, {self._one_of(2, 3)}, {self._one_of(1, 2, 3)})",
            lambda: f".chunk(2, {self._axis(tensor)})[-1]",
            lambda: self._one_of(".squeeze()", ".mT", ".detach()"),
        )
        return f"{self._new_name()} = {name}{view()}"

    def _strided_view(self):
        name, tensor = self._pick()
        shape = [self._random.randint(1, 4) for _ in range(self._random.randint(0, 3))]
        return f"{self._new_name()} = {name}.as_strided{self._geometry_within(tensor, shape)}"

    def _typed_view(self):
        name, tensor = self._pick()
        dtype = self._one_of(*_DTYPES)
        _require(torch.bool not in (dtype, tensor.dtype))  # Most bytes are not valid bools.
        views = [f"{name}.view({dtype})"]
        if tensor.is_complex():
            views += [
                f"{name}.{part}" for part in ("conj()", "conj()", "real", "imag", "conj().imag")
            ]
            views.append(f"torch.view_as_real({name})")
        elif tensor.dtype == torch.float32 and tensor.shape[-1:] == (2,):
            views.append(f"torch.view_as_complex({name})")
        return f"{self._new_name()} = {self._one_of(*views)}"

    def _move(self):
        name, tensor = self._pick()
        self._moves(name)
        axis = self._axis(tensor)
        copy = self._one_of(
            lambda: f"{name}.clone()",
            lambda: f"{name}.contiguous()",
            lambda: f"{name}.reshape({self._factors(tensor.numel())})",
            lambda: f"{name}.flip({axis})",
            lambda: f"torch.cat([{name}, {name}], {axis})",
            lambda: f"{name}.index_select({axis}, {self._indices(tensor.shape[axis])})",
        )
        return f"{self._new_name()} = {copy()}"

    def _compute(self):
        name, tensor = self._pick()
        other, _ = self._pick()
        dtype = self._one_of(*_DTYPES)
        self._converts(name, dtype)
        self._computes_on(other, self._new_name())
        expression = self._one_of(
            lambda: f"{name}.to({dtype})",
            lambda: f"{name} {self._one_of('+', '-', '==')} {other}",
            lambda: f"{name} + {self._random.randint(1, 5)}",
            lambda: f"{name}.sum({self._axis(tensor)}, keepdim={self._one_of(True, False)})",
        )
        return f"{self._new_name()} = {expression()}"

    def _overwrite(self):
        name, target = self._target()
        value = self._random.randint(1, 9)
        if self._random.random() < 0.5:
            return self._one_of(
                lambda: f"{name}.fill_({value})",
                lambda: f"{name}[{self._subscript(target)}] = {value}",
                lambda: (
                    f"{name}[{self._indices(target.shape[0] if target.dim() else 0)}] = {value}"
                ),
                lambda: f"{name}.masked_fill_({self._make(target.shape, torch.bool)}, {value})",
                lambda: f"{name}.copy_({self._make(target.shape, target.dtype)}.cpu())",
            )()
        expression, source = self._source_for(target)
        if source and self._scope[source].dtype != target.dtype:
            self._converts(source, target.dtype)
        elif source:
            self._moves(source)
        return f"{name}.copy_({expression})"

    def _update(self):
        name, target = self._target()
        expression, source = self._source_for(target)
        self._computes_on(name, *filter(None, [source]))
        return self._one_of(
            f"{name}.add_({expression})",
            f"{name}.sub_({expression})",
            f"{name}.mul_({self._one_of(2, 3)})",
            f"{name}.add_({self._random.randint(1, 5)})",
            f"torch.add({expression}, {self._make(target.shape, target.dtype)}, out={name})",
        )

    def _feed_back(self):
        """A write of what the same storage holds elsewhere, which must not happen in place."""
        name, target = self._target()
        self._computes_on(name)
        _require(target.numel() > 1)
        source = f"{name}.as_strided{self._geometry_within(target, list(target.shape))}.clone()"
        _require(_is_tame(eval(source, self._scope)))
        rows = self._indices(len(target))
        return self._one_of(
            f"{name}.copy_({source})",
            f"{name}.add_({source})",
            f"{name}[{rows}] = {source}[{rows}]",
        )

    def _walk(self):
        """One signature at several offsets, which the engine turns into a run-time value."""
        name, target = self._target()
        self._computes_on(name)
        axis = self._axis(target)
        part = self._one_of(f"select({axis}, i)", f"narrow({axis}, i, 2)")
        count = target.shape[axis] - ("narrow" in part)
        return f"for i in range({min(count, 4)}): {name}.{part}.add_(i + 1)"

    def _resize(self):
        name, tensor = self._pick()
        _require(tensor.numel() > 0)
        self._moves(name)
        shape = self._one_of(*_SHAPES)
        kept = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
        grows = math.prod(shape) > kept and shape != tensor.shape
        return f"{name}.resize_({shape})" + (f".view(-1)[{kept}:].fill_(1)" if grows else "")

    def _rebind(self):
        (name, tensor), (other, source) = self._pick(), self._pick()
        _require(not any(each.is_conj() or each.is_neg() for each in (tensor, source)))
        return self._one_of(f"{name}.set_({other})", f"{name}.data = {other}", f"{name}.t_()")

    def _read(self):
        _require(len(self._scope["reads"]) < _MAX_READS)
        return f"read({self._pick()[0]})"

    def _delete(self):
        names = list(tensors_of(self._scope))
        _require(len(names) > 1)
        return f"del {self._one_of(*names)}"
