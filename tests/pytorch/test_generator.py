"""Generators of the device: seeds, state and independence."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def draw(generator=None):
    return torch.rand(8, device="tpu", generator=generator).tolist()


def test_the_state_is_a_seed_and_an_offset():
    generator = torch.Generator("tpu").manual_seed(2**63 + 5)
    draw(generator)
    seed, offset = struct.unpack("<QQ", bytes(generator.get_state().tolist()))
    assert seed == generator.initial_seed() == 2**63 + 5
    assert offset == generator.get_offset() > 0 and offset % 4 == 0


def test_a_state_replays_the_stream(mode):
    torch.manual_seed(3)
    first = draw()
    state = torch.tpu.get_rng_state()
    second = draw()
    torch.tpu.set_rng_state(state)
    assert draw() == second != first
    assert draw(torch.Generator("tpu").set_state(state)) == second


def test_generators_are_independent():
    torch.manual_seed(4)
    host_state = torch.get_rng_state()
    generator = torch.Generator("tpu").manual_seed(4)
    twin = generator.clone_state()
    assert draw(generator) == draw(twin) == draw()
    assert torch.equal(torch.get_rng_state(), host_state)


def test_fork_rng_restores_the_device():
    torch.manual_seed(5)
    with torch.random.fork_rng(device_type="tpu"):
        inside = draw()
    assert draw() == inside


def test_threads_never_draw_the_same_numbers():
    generator = torch.Generator("tpu")
    with ThreadPoolExecutor(4) as pool:
        drawn = list(pool.map(lambda _: tuple(draw(generator)), range(32)))
    assert len(set(drawn)) == 32


def test_bad_states_and_generators_are_refused():
    generator = torch.Generator("tpu")
    with pytest.raises(RuntimeError, match="wrong size"):
        generator.set_state(torch.get_rng_state())
    with pytest.raises(RuntimeError, match="multiple of 4"):
        generator.set_offset(3)
    with pytest.raises(RuntimeError, match="Expected a 'tpu' device type for generator"):
        draw(torch.Generator())
    with pytest.raises(RuntimeError, match="device"):
        torch.rand(3, generator=generator)
