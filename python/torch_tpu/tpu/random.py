"""The default generator. Its state lives on the host, so none of this opens the device."""

from collections.abc import Iterable

import torch
from torch.types import Device

from torch_tpu import _C
from torch_tpu.tpu.devices import check_device

default_generators: tuple[torch.Generator, ...] = (_C.default_generator(),) * _C.device_count


def get_rng_state(device: Device = "tpu") -> torch.Tensor:
    return default_generators[check_device(device)].get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = "tpu") -> None:
    # A checkpoint loaded with map_location="tpu" brings the state to the device with the rest.
    default_generators[check_device(device)].set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in default_generators]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    default_generators[0].manual_seed(int(seed))


def seed() -> None:
    """Seeds the generator with a random number."""
    default_generators[0].seed()


def initial_seed() -> int:
    return default_generators[0].initial_seed()


manual_seed_all = manual_seed
seed_all = seed
