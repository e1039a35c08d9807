"""Each of these fails once PyTorch no longer needs one of the patches in torch_tpu._patches."""

import contextlib
import inspect

import pytest
import torch
from torch._inductor.codegen import common
from torch.optim.adam import adam
from torch.optim.optimizer import _default_to_fused_or_foreach

from torch_tpu._ops import _jax
from torch_tpu._startup import _versions


def test_inductor_still_takes_the_device_for_pallas():
    common.init_backend_registration()
    assert type(common.get_scheduling_for_device("tpu")(None)).__name__ == "PallasScheduling"


def test_grouped_products_still_trace_only_in_bfloat16_on_other_devices():
    x, ends = torch.ones(8, 8, device="meta"), torch.ones(2, dtype=torch.int32, device="meta")
    with pytest.raises(RuntimeError, match="BF16"):
        torch._grouped_mm(x, x, ends)


def test_adam_still_defaults_to_its_foreach_form():
    parameters = [torch.zeros(2, device="tpu", requires_grad=True)]
    assert _default_to_fused_or_foreach(parameters, differentiable=False) == (False, True)
    assert "use_fused=False" in inspect.getsource(adam)


def test_sgd_still_starts_its_momentum_as_a_copy():
    from torch.optim.sgd import _multi_tensor_sgd

    assert "clone()" in inspect.getsource(_multi_tensor_sgd)


@pytest.mark.skipif(not _versions.HAS_CHUNKED_LOSSES, reason="this PyTorch has no chunked losses")
def test_chunked_losses_still_sum_in_half_precision_on_other_devices():
    options = torch.nn.LinearCrossEntropyOptions()
    unpatched = inspect.unwrap(type(options)._adjust)
    chosen = unpatched(options, 8, 8, 8, torch.bfloat16, torch.device("tpu"))
    assert chosen.acc_dtype == torch.bfloat16


def test_dlpack_still_does_not_know_the_devices_name():
    with pytest.raises(ValueError, match="Unknown device type"):
        inspect.unwrap(torch.Tensor.__dlpack_device__)(torch.empty(1, device="tpu"))


def test_multiprocessing_still_takes_the_device_for_the_cpu():
    with pytest.raises(RuntimeError, match="only available on CPU"):
        torch.multiprocessing.reductions.reduce_storage(torch.UntypedStorage(1, device="tpu"))


def test_jagged_attention_still_splits_its_sequences_on_other_devices():
    from torch.nested._internal import sdpa

    assert "split(list(lengths)" in inspect.getsource(sdpa.jagged_scaled_dot_product_attention)


def test_the_default_group_still_lacks_gloo():
    config = torch.distributed.distributed_c10d.BackendConfig("gloo")
    inspect.unwrap(type(config).__init__)(config, "undefined")
    assert config.device_backend_map == {"tpu": "tpu_dist"}


def test_pytorch_still_says_only_that_rank_is_not_set(monkeypatch):
    from torch.distributed.rendezvous import _rendezvous_handlers

    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match="RANK expected, but not set$"):
        next(inspect.unwrap(_rendezvous_handlers["env"])("env://"))


def test_flex_attention_still_refuses_the_device():
    from torch.nn.attention import flex_attention

    x = torch.zeros(1, device="tpu")
    refusal = pytest.raises(ValueError, match="only supported on")
    with contextlib.nullcontext() if _versions.FLEX_ATTENTION_KNOWS_THE_DEVICE else refusal:
        flex_attention._validate_device.original(x, x, x)


@pytest.mark.slow
def test_helion_still_asks_jax_for_devices_and_wants_a_tpus_name():
    _jax.keep_on_cpu()
    launcher = pytest.importorskip("helion.runtime.pallas.launcher")
    assert "jax.devices()" in inspect.getsource(pytest.importorskip("helion._hardware"))
    with pytest.raises(RuntimeError, match="Unsupported TorchTPU device"):
        launcher._ensure_cpu_tpu_info("XLA CPU")


@pytest.mark.slow
def test_pallas_still_interprets_only_slices_of_a_fixed_size():
    _jax.keep_on_cpu()
    jax = pytest.importorskip("jax")
    from jax._src.state import discharge, indexing

    def read(x, size):
        indexer = indexing.NDIndexer.from_indices_shape((indexing.Slice(0, size),), x.shape)
        return discharge.transform_array(x, [indexer])

    with pytest.raises(TypeError, match="concrete"):
        jax.eval_shape(read, jax.ShapeDtypeStruct((4,), "float32"), 2)


def test_fsdp_still_packs_a_layer_into_rows():
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    source = inspect.getsource(_fsdp_collectives)
    assert "all_gather_output.view(world_size, -1)" in source


def test_the_ring_still_branches_on_the_rank():
    from torch.distributed.tensor.experimental._context_parallel import _attention

    assert "i <= rank" in inspect.getsource(_attention._templated_ring_attention)


def test_saving_on_the_host_still_waits_unless_cuda_can_pin():
    source = inspect.getsource(torch.autograd.graph.save_on_cpu)
    assert "tensor.cpu()" in source and 'device_type: str = "cuda"' in source


def test_data_parallel_still_scatters_only_for_cuda():
    assert "torch._C._scatter(" in inspect.getsource(torch.nn.parallel.comm.scatter)
