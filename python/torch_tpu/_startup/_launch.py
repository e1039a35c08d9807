"""What libtpu must be told before it starts, when each device of a slice has its own process."""

import math
import os
import re

from torch_tpu._startup import _platform, _settings, _slices

_number = _settings.whole_number

_FIRST_PORT = 8070
_PORTS = range(1, 1 << 16)
_SHAPE = r"[0-9]{1,9}(\s*[,x*\N{MULTIPLICATION SIGN}]\s*[0-9]{1,9}){0,3},?"
_FLAT_CHIPS = ("v5e", "v6e")
# Ranks launch programs of their own between those that they share, which this check would refuse.
_LAUNCH_BARRIER = "xla_tpu_use_enhanced_launch_barrier"

_job: tuple[int, int] | None = None


def describe_job(rank: int, world_size: int) -> None:
    """Notes what init_process_group was told, and checks the user's settings against it."""
    global _job
    _given_topology(slice_size(world_size))
    _given_addresses(slice_size(world_size))
    _job = rank, world_size


def slice_size(world_size: int) -> int:
    """How many of the job's ranks share a slice. A slice may also run a job of its own."""
    if _slices.count() == 1 or world_size == 1:
        return world_size
    shape = _parse_topology("TORCH_TPU_TOPOLOGY")
    hosts = len(_items("TPU_WORKER_HOSTNAMES")) or 1
    sizes = {
        "TORCH_TPU_SLICEBUILDER_ADDRESSES": len(_items("TORCH_TPU_SLICEBUILDER_ADDRESSES")),
        "TORCH_TPU_TOPOLOGY": math.prod(shape) if shape else 0,
        "TPU_PROCESS_ADDRESSES": len(
            _launchers_addresses(world_size // _slices.count(), world_size)
        ),
        "its hosts": hosts * (_ranks_per_host(world_size) or world_size),
    }
    source, size = next((source, size) for source, size in sizes.items() if size)
    if size >= world_size:
        return world_size
    _slices.check_size(size, source, world_size)
    return size


def prepare_libtpu() -> None:
    variables = worker_variables(*_rank_and_world_size())
    os.environ.pop(_slices.SKIP, None)  # libtpu may take any value for yes
    os.environ.update(variables)


def advice_on_a_slow_start() -> str:
    world_size = _rank_and_world_size()[1]
    if world_size == 1:
        return "Another process may hold the chip: TPU_VISIBLE_DEVICES chooses another."
    others = ", and rank 0 at MEGASCALE_COORDINATOR_ADDRESS" * (slice_size(world_size) < world_size)
    return (
        f"All {world_size} ranks must start, and reach each other at TPU_PROCESS_ADDRESSES"
        f"{others}. If "
        "they have, libtpu's handshake may be stuck. On a network that you trust, adding "
        "--slicebuilder_use_insecure_grpc=true to LIBTPU_INIT_ARGS skips it, and with it all "
        "authentication between the ranks."
    )


def own_gpu() -> int:
    """Ranks share GPUs only where the host has too few."""
    gpus = _platform.count_gpus()
    return (_number("LOCAL_RANK") or 0) % gpus if gpus > 1 else 0


def host_device_count() -> int:
    return _platform.find_chips().number


def job_variables(hosts: int | None, per_host: int | None) -> dict[str, str]:
    """The slice's shape and addresses, which are the same for all its workers."""
    for name, count in (("nnodes", hosts), ("nproc_per_node", per_host)):
        if count is not None and count < 1:
            raise ValueError(f"{name} cannot be {count}.")
    if not host_device_count():
        return {}
    hosts = hosts or _number("NNODES") or len(_items("TPU_WORKER_HOSTNAMES")) or 1
    if _slices.count() > 1:  # the count of nodes may be that of all the slices
        hosts = min(hosts, len(_items("TPU_WORKER_HOSTNAMES")) or 1)
    per_host = per_host or _number("TORCH_TPU_DEVICES_PER_HOST") or host_device_count()
    return {
        "TORCH_TPU_TOPOLOGY": _topology(hosts * per_host, per_host),
        "TORCH_TPU_SLICEBUILDER_ADDRESSES": ",".join(_addresses(hosts * per_host, per_host)),
    }


def worker_variables(rank: int, world_size: int) -> dict[str, str]:
    """Gives this process one device, so that the host's others stay free."""
    # Without this, libtpu would wait for the other slices that MEGASCALE_* tells of.
    alone = {_slices.SKIP: _settings.read(_slices.SKIP) or "true"}
    if world_size == 1:
        return alone | _variables_alone()
    size = slice_size(world_size)
    per_host = _ranks_per_host(size)
    local_rank = _number("LOCAL_RANK")
    local_rank = rank % max(per_host, 1) if local_rank is None else local_rank
    variables = {"LIBTPU_INIT_ARGS": _flags_of_a_worker(rank)}
    if not (addresses := _launchers_addresses(size)):
        variables |= _shape_variables(_own_device(local_rank), _topology(size, per_host))
        addresses = _addresses(size, per_host)
        variables |= _address_variables(rank % size, addresses)
    if size == world_size:
        return alone | variables
    return variables | _slices.variables(rank, local_rank, size, addresses)


def _launchers_addresses(*sizes: int) -> list[str]:
    """If it has set libtpu up for a slice of such a size. Kubernetes lists only the hosts."""
    addresses = _items("TPU_PROCESS_ADDRESSES")
    return addresses if len(addresses) in sizes and len(_visible_devices()) == 1 else []


def _ranks_per_host(most: int) -> int:
    return (
        _number("LOCAL_WORLD_SIZE")
        or _number("TORCH_TPU_DEVICES_PER_HOST")
        or min(most, host_device_count())
    )


def _rank_and_world_size() -> tuple[int, int]:
    return _job or (_number("RANK") or 0, _number("WORLD_SIZE") or 1)


def _variables_alone() -> dict[str, str]:
    device = _own_device(_number("LOCAL_RANK") or 0)
    axes = 4 if _platform.find_chips().devices_per_chip > 1 else 3
    variables = _shape_variables(device, ",".join("1" * axes))
    if not _items("TPU_PROCESS_ADDRESSES"):
        return variables
    port = _first_port() + (int(device) if re.fullmatch("[0-9]{1,3}", device) else 0)
    return variables | _address_variables(0, [f"localhost:{port}"])


def _shape_variables(device: str, topology: str) -> dict[str, str]:
    one_chip = re.sub(r"\d+", "1", topology)
    return {
        **dict.fromkeys(("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"), device),
        **dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"), one_chip),
        **dict.fromkeys(("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"), topology),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def _address_variables(rank: int, addresses: list[str]) -> dict[str, str]:
    return {
        "TPU_PROCESS_ADDRESSES": ",".join(addresses),
        "TPU_PROCESS_PORT": addresses[rank].rpartition(":")[2],
        "CLOUD_TPU_TASK_ID": str(rank),
    }


def _flags_of_a_worker(rank: int) -> str:
    flags = os.environ.get("LIBTPU_INIT_ARGS", "").replace("${RANK}", str(rank))
    barrier = re.compile(rf"(?<!\S)--?{_LAUNCH_BARRIER}(=\S*)?(?!\S)")
    if any(value.lower() not in ("=false", "=0") for value in barrier.findall(flags)):
        _settings.say(
            f"turning off --{_LAUNCH_BARRIER} in LIBTPU_INIT_ARGS, since it hangs jobs of several "
            "ranks. Importing JAX turns it on."
        )
    return f"{barrier.sub('', flags).strip()} --{_LAUNCH_BARRIER}=false".strip()


def _first_port() -> int:
    return _number("TORCH_TPU_BASE_PORT") or _FIRST_PORT


def _items(variable: str) -> list[str]:
    return re.findall(r"[^,;\s\"']+", _settings.read(variable))


def _chosen_devices() -> list[str]:
    return _items("TPU_VISIBLE_DEVICES") or _items("TPU_VISIBLE_CHIPS")


def _visible_devices() -> list[str]:
    return _chosen_devices() or [str(index) for index in range(host_device_count())]


def _own_device(local_rank: int) -> str:
    visible = _visible_devices()
    if len(visible) == 1 and _chosen_devices():  # the launcher has chosen for this worker
        return visible[0]
    if local_rank >= len(visible):
        raise ValueError(
            f"Local rank {local_rank} has no device: this host shows {len(visible)}. Start at most "
            f"that many processes on it."
        )
    return visible[local_rank]


def _parse_topology(variable: str) -> list[int] | None:
    text = _settings.read(variable)
    if not text:
        return None
    if not re.fullmatch(_SHAPE, text.lower()):
        raise ValueError(f"{variable} cannot be {text!r}. Use a shape such as 2,4,1 or 2x4.")
    sizes = [int(size) for size in re.findall("[0-9]+", text)]
    sizes += [1] * (3 - len(sizes))
    cores = _platform.find_chips().devices_per_chip
    return [*sizes, cores] if len(sizes) == 3 and cores > 1 else sizes


def _size_in_words(size: int) -> str:
    if _slices.count() > 1:
        return f"a slice of this job has {size} ranks"
    return f"the world size is {size}. A job of several slices needs MEGASCALE_NUM_SLICES"


def _given_topology(world_size: int) -> list[int] | None:
    sizes = _parse_topology("TORCH_TPU_TOPOLOGY")
    if sizes and math.prod(sizes) != world_size:
        raise ValueError(
            f"TORCH_TPU_TOPOLOGY is {_settings.read('TORCH_TPU_TOPOLOGY')}, which has "
            f"{math.prod(sizes)} devices, but {_size_in_words(world_size)}."
        )
    return sizes


def _usual_topology(world_size: int, is_one_host: bool) -> list[int]:
    """Slices double along one axis after another."""
    chips = _platform.find_chips()
    count, rest = divmod(world_size, chips.devices_per_chip)
    if rest or count.bit_count() != 1 or (chips.name == "v8i" and not is_one_host):
        raise ValueError(
            f"No usual slice of {chips.name} has {world_size} devices. Change the number of "
            "processes, or give the slice's shape in TORCH_TPU_TOPOLOGY."
        )
    axes = 2 if chips.name in _FLAT_CHIPS or (is_one_host and count <= 4) else 3
    axes = 1 if chips.name == "v8i" else axes
    doublings = count.bit_length() - 1
    sizes = [1 << ((doublings + axis) // axes) for axis in range(axes)] + [1] * (3 - axes)
    return [*sizes, chips.devices_per_chip] if chips.devices_per_chip > 1 else sizes


def _topology(world_size: int, per_host: int) -> str:
    sizes = _given_topology(world_size)
    if sizes is None and world_size > per_host:  # the platform describes the whole slice
        whole = _parse_topology("TPU_TOPOLOGY")
        sizes = whole if whole and math.prod(whole) == world_size else None
    return ",".join(map(str, sizes or _usual_topology(world_size, world_size <= per_host)))


def _given_addresses(world_size: int) -> list[str]:
    variable = "TORCH_TPU_SLICEBUILDER_ADDRESSES"
    addresses = _items(variable)
    for address in addresses:
        parts = re.fullmatch(r".+:([0-9]{1,5})", address)
        if not parts or int(parts[1]) not in _PORTS:
            raise ValueError(f"{variable} should list host:port for each rank, not {address!r}.")
    if addresses and len(addresses) != world_size:
        raise ValueError(
            f"{variable} has {len(addresses)} addresses, but {_size_in_words(world_size)}."
        )
    return addresses


def _addresses(world_size: int, per_host: int) -> list[str]:
    if given := _given_addresses(world_size):
        return given
    hosts = _items("TPU_WORKER_HOSTNAMES") if world_size > per_host else ["localhost"]
    if len(hosts) * per_host != world_size:
        raise ValueError(
            f"The job has {world_size} ranks with {per_host} on each host, but "
            f"TPU_WORKER_HOSTNAMES lists {len(hosts)} hosts. List them there in the order of their "
            "node ranks, or set TORCH_TPU_SLICEBUILDER_ADDRESSES. A job of several slices needs "
            "MEGASCALE_NUM_SLICES."
        )
    first = _first_port()
    if first + per_host - 1 not in _PORTS:
        raise ValueError(f"TORCH_TPU_BASE_PORT is {first}, which leaves no {per_host} ports.")
    return [f"{host}:{first + index}" for host in hosts for index in range(per_host)]
