"""safetensors, accelerate and transformers."""

import functools
import inspect
import os
import sys
from pathlib import Path
from typing import Any, Self

import torch

from torch_tpu._startup._standby import ask


class _Moving:
    """A file of safetensors, or a slice of one of its tensors, whose results go to a device."""

    def __init__(self, source: Any, device: Any) -> None:
        self._source, self._device = source, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> Self:
        self._source.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._source.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._source[index].to(self._device)

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._source.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}


def open_safetensors_on_the_device(module: Any) -> None:
    """It has a fixed list of devices. peft gives it the current accelerator, and so loads
    nothing."""
    original = module.safe_open

    class Opener(type):
        def __call__(cls, filename: Any, framework: str, device: Any = "cpu", **others: Any) -> Any:
            if str(device).partition(":")[0] != "tpu":
                return original(filename, framework, device, **others)
            ask()
            return _Moving(original(filename, framework, "cpu", **others), device)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, (original, _Moving))

    module.safe_open = Opener("safe_open", (), {"__doc__": original.__doc__, "original": original})


def join_accelerates_ranks(module: Any) -> None:
    """It has no distributed type for the device, so under torchrun each rank would train alone.

    MULTI_GPU is its type for DDP and FSDP on any device, but for the choice of that device.
    """
    from torch_tpu import tpu

    state, kinds = module.PartialState, module.DistributedType
    prepare, set_device = state._prepare_backend, state.set_device

    @functools.wraps(prepare)
    def prepare_backend(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        backend, kind = prepare(self, cpu, *args, **kwargs)
        is_launched = int(os.environ.get("LOCAL_RANK", -1)) != -1
        if kind is kinds.NO and is_launched and not cpu and self.default_device.type == "tpu":
            return backend or "tpu_dist", kinds.MULTI_GPU
        return backend, kind

    @functools.wraps(set_device)
    def choose_device(self: Any) -> None:
        is_ours = self.distributed_type is kinds.MULTI_GPU and self.default_device.type == "tpu"
        if self.device is None and is_ours:
            self.device = torch.device("tpu", tpu.current_device())
        set_device(self)

    prepare_backend.original = prepare  # type: ignore[attr-defined]
    state._prepare_backend, state.set_device = prepare_backend, choose_device


def checkpoint_the_generator(module: Any) -> None:
    """Trainer saves only the generators of devices that it lists, so dropout would not resume."""
    from torch_tpu import tpu

    trainer = module.Trainer
    save, load = trainer._save_rng_state, trainer._load_rng_state

    def file_in(folder: str, self: Any) -> Path:
        return Path(folder, f"rng_state_tpu_{self.args.process_index}.pth")

    @functools.wraps(save)
    def save_too(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if self.args.device.type == "tpu":
            torch.save(tpu.get_rng_state(), file_in(output_dir, self))

    @functools.wraps(load)
    def load_too(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        if checkpoint and self.args.device.type == "tpu" and file_in(checkpoint, self).exists():
            tpu.set_rng_state(torch.load(file_in(checkpoint, self), weights_only=True))

    trainer._save_rng_state, trainer._load_rng_state = save_too, load_too


def forget_the_hardware(module: Any) -> None:
    """transformers caches what it has found, perhaps from before the device was asked for."""
    for name, check in vars(module).items():
        if name.startswith("is_torch_") and hasattr(check, "cache_clear"):
            check.cache_clear()


def run_pipelines_on_the_device(module: Any) -> None:
    """A pipeline looks up a device's number, which is 0 by default, in a fixed list of devices."""
    start = module.Pipeline.__init__
    signature = inspect.signature(start)

    @functools.wraps(start)
    def start_on_device(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        device = call.arguments.get("device")
        if device is None and getattr(call.arguments["model"], "hf_device_map", None) is None:
            device = 0
        if isinstance(device, int) and device >= 0 and not torch.cuda.is_available():
            call.arguments["device"] = torch.device("tpu", device)
        start(*call.args, **call.kwargs)

    module.Pipeline.__init__ = start_on_device


def quantise_on_the_device(module: Any) -> None:
    """With no device_map, a model for bitsandbytes goes to one of a fixed list of devices."""
    from torch_tpu import tpu

    def mend(quantizer: Any) -> None:
        original = quantizer.update_device_map

        @functools.wraps(original)
        def update_device_map(self: Any, device_map: Any) -> Any:
            if device_map is None and not torch.cuda.is_available():
                device_map = {"": torch.device("tpu", tpu.current_device())}
            return original(self, device_map)

        quantizer.update_device_map = update_device_map

    for name in vars(module).keys() & {"Bnb4BitHfQuantizer", "Bnb8BitHfQuantizer"}:
        mend(getattr(module, name))


def offer_the_device(module: Any) -> None:
    """sentence-transformers picks from a fixed list, and would quietly settle for the CPU."""
    original = module.get_device_name

    @functools.wraps(original)
    def get_device_name() -> Any:
        return "tpu" if (name := original()) == "cpu" and "torch.tpu" in sys.modules else name

    module.get_device_name = get_device_name


def exchange_tokens_in_fixed_shapes(module: Any) -> None:
    """Its expert parallelism reads the sizes of each exchange from the device."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    from torch_tpu._adapters import experts
    from torch_tpu.tpu.distributed._sizes import common_size

    if (kind := getattr(module, "AllToAllEP", None)) is None:
        return
    exchange, pad = kind.__call__, torch.nn.functional.pad

    def run_experts(self: Any, tokens: Any, choices: Any, weights: Any) -> Any:
        group, held, count = self.ep_mesh.get_group(), self.num_local_experts, len(tokens)
        # The lookup raises for an expert that no rank has, whose tokens would otherwise be lost.
        known = torch.arange(held * group.size(), dtype=torch.int32, device=tokens.device)
        choices = known.index_select(0, choices.flatten()).view_as(choices)
        spare = (0, 0, 0, common_size(count, group) - count)  # the ranks' batches may differ
        choices = experts.held_here(
            experts.share(pad(choices, spare, value=-1), group), held, group
        )
        tokens, weights = (experts.share(pad(x, spare), group) for x in (tokens, weights))
        results = self.experts_forward(tokens, choices.long(), weights * (choices < held))
        # FSDP2 would lose its hook on a view that the model then adds to.
        return experts.bring_back(results, group)[:count].clone()

    @functools.wraps(exchange)
    def exchange_with_all(self: Any, tokens: Any, choices: Any, weights: Any) -> Any:
        if type(self) is not kind or not experts.suits(tokens, self.ep_mesh.size()):
            return exchange(self, tokens, choices, weights)
        mesh = self.tp_mesh
        if mesh.size() == 1:
            return run_experts(self, tokens, choices, weights)
        # These ranks have one batch, so each sends a part of it.
        wholes = (DTensor.from_local(x, mesh, [Replicate()]) for x in (tokens, choices, weights))
        part = run_experts(self, *(x.redistribute(mesh, [Shard(0)]).to_local() for x in wholes))
        strides = (tokens.size(1), 1)
        whole = DTensor.from_local(part, mesh, [Shard(0)], shape=tokens.shape, stride=strides)
        return whole.full_tensor()

    kind.__call__ = exchange_with_all
