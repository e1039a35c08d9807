"""Autograd beyond one backward pass: higher orders, forward mode, torch.func, hooks, replays."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, checkpoint_sequential


def make_mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 3)), (5, 4)


def make_cnn():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3), nn.LogSoftmax(1)), (3, 2, 6, 6)


def assert_matches_cpu(compute, make=make_mlp):
    """Runs compute(model, inputs) on both devices, in float64 so that the match is close."""
    torch.manual_seed(0)
    model, shape = make()
    model, inputs = model.double(), torch.randn(shape, dtype=torch.float64)
    actual = compute(copy.deepcopy(model).to("tpu"), inputs.to("tpu"))
    expected = compute(model, inputs)
    torch.testing.assert_close(tree_map_only(torch.Tensor, torch.Tensor.cpu, actual), expected)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("make", [make_mlp, make_cnn])
def test_gradient_penalty(make):
    def compute(model, inputs):
        inputs.requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
        (slope.flatten(1).norm(dim=1) - 1).square().mean().backward()
        return gradients(model)

    assert_matches_cpu(compute, make)


@pytest.mark.parametrize("make", [make_mlp, make_cnn])
def test_forward_mode(make):
    def compute(model, inputs):
        with forward_ad.dual_level():
            outputs = model(forward_ad.make_dual(inputs, inputs.cos()))
            outputs = outputs.clone()
            outputs[:, 1].mul_(2)
            return tuple(forward_ad.unpack_dual(outputs))

    assert_matches_cpu(compute, make)


def test_numerical_gradients_agree():
    inputs = torch.linspace(-1, 1, 4, dtype=torch.float64).to("tpu").requires_grad_()

    def function(values):
        return values.softmax(0) * values.tanh()

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("make", [make_mlp, make_cnn])
def test_per_sample_gradients(make):
    def compute(model, inputs):
        def loss(parameters, sample):
            return func.functional_call(model, parameters, sample[None]).square().sum()

        return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), inputs)

    assert_matches_cpu(compute, make)


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, func.hessian, func.functionalize])
def test_function_transforms(transform):
    assert_matches_cpu(lambda model, inputs: transform(lambda x: model(x).mul_(2))(inputs[0]))


def test_hooks_see_and_change_gradients(mode):
    def compute(model, inputs):
        seen = []
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        model[2].register_full_backward_hook(lambda _, __, out: seen.append(out[0].cpu()))
        model[3].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.cpu()))
        model(inputs).square().sum().backward()
        return seen, gradients(model)

    assert_matches_cpu(compute)


def test_saved_tensors_on_the_host():
    def compute(model, inputs):
        with torch.autograd.graph.save_on_cpu():
            loss = model(inputs).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return gradients(model)

    assert_matches_cpu(compute)


def test_graph_across_devices():
    def compute(model, inputs):
        host_inputs = inputs.cpu().requires_grad_()
        model(host_inputs.to(inputs.device)).cpu().square().sum().backward()
        return host_inputs.grad, gradients(model)

    assert_matches_cpu(compute)


def test_changing_a_saved_tensor_is_an_error():
    result = torch.ones(3, device="tpu", requires_grad=True).exp()
    result[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("nested", [True, False])
def test_checkpointing_replays_dropout(reentrant, nested):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8), nn.Dropout()).to("tpu")
    inputs = torch.ones(16, 8, device="tpu", requires_grad=True)

    def in_segments(values):
        return checkpoint_sequential(model, 2, values, use_reentrant=reentrant)

    def run(forward):
        torch.manual_seed(1)
        model.zero_grad()
        forward(inputs).square().sum().backward()
        return [each.cpu() for each in (*gradients(model), torch.rand(4, device="tpu"))]

    def in_nest(values):
        return checkpoint(in_segments, values, use_reentrant=reentrant)

    torch.testing.assert_close(run(in_nest if nested else in_segments), run(model))


@pytest.mark.filterwarnings("ignore:.*(Anomaly Detection|Error detected)")
def test_detect_anomaly_names_the_function(mode):
    values = torch.tensor([0.0, 4.0], device="tpu", requires_grad=True)
    with torch.autograd.detect_anomaly():
        F.relu(values).sum().backward()
        with pytest.raises(RuntimeError, match="'SqrtBackward0' returned nan"):
            (values.sqrt() * 0).sum().backward()
    assert values.grad.tolist() == [0, 1]


RESUMABLE_RUN = """
    import os
    import torch
    from torch import nn

    torch.manual_seed(int(os.environ["SEED"]))
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.ReLU(), nn.Linear(32, 1)).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def train(steps):
        for _ in range(steps):
            inputs = torch.randn(16, 8, device="tpu")
            loss = nn.functional.mse_loss(model(inputs), inputs[:, :1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    if os.path.exists("state.pt"):
        weights, moments, random = torch.load("state.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        torch.tpu.set_rng_state(random)
    else:
        list(train(4))
        state = model.state_dict(), optimizer.state_dict(), torch.tpu.get_rng_state()
        torch.save(state, "state.pt")
    print(*train(4))
"""


@pytest.mark.slow
def test_run_with_dropout_resumes_in_a_new_process(run_script):
    first, resumed = (run_script(RESUMABLE_RUN, SEED=seed).stdout.split() for seed in (1, 2))
    assert len(set(first)) == 4
    assert list(map(float, resumed)) == pytest.approx(list(map(float, first)), rel=1e-6)
