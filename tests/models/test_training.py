"""Unchanged training scripts give the CPU's numbers, and settle on a fixed set of programs."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import torchtpu  # noqa: F401
from bench import workloads


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))


def batches(count):
    torch.manual_seed(1)
    inputs = torch.randn(64 * count, 20)
    return DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), batch_size=64)


def weights(model):
    return [parameter.detach().cpu() for parameter in model.parameters()]


def footprint():
    return torch.tpu.stats()["compiles"], torch.tpu.memory_allocated(), torch.tpu.memory_reserved()


def train_mlp(device, make_optimizer):
    model = mlp().to(device)
    optimizer = make_optimizer(model.parameters())
    losses = []
    for inputs, labels in batches(10):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), weights(model)


def test_mlp_has_the_losses_of_the_cpu(mode):
    torch.testing.assert_close(
        train_mlp("tpu", torch.optim.AdamW), train_mlp("cpu", torch.optim.AdamW)
    )


@pytest.mark.parametrize(
    "kernel", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adam, {}), (torch.optim.AdamW, {})],
)
def test_optimizers_compile_nothing_under_a_schedule_with_clipping(kind, options, kernel):
    def train(device):
        model = mlp().to(device)
        optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, **options, **kernel)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=9)
        counts = []
        for inputs, labels in batches(8):
            functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            counts.append(torch.tpu.stats())
        return weights(model), counts

    trained, counts = train("tpu")
    torch.testing.assert_close(trained, train("cpu")[0])
    assert counts[-1]["compiles"] == counts[2]["compiles"]
    assert counts[-1]["launches"] - counts[2]["launches"] == 5


@pytest.mark.parametrize(
    "options",
    [{"amsgrad": True, "maximize": True}, {"weight_decay": 1, "decoupled_weight_decay": True}],
    ids=str,
)
def test_adam_keeps_its_state_when_a_parameter_misses_a_step(options):
    def train(device):
        torch.manual_seed(0)
        parameters = [torch.randn(3).to(device).requires_grad_() for _ in range(2)]
        optimizer = torch.optim.Adam(parameters, lr=0.1, **options)
        for used in (2, 2, 1, 2):
            optimizer.zero_grad()
            sum(parameter.sin().sum() for parameter in parameters[:used]).backward()
            optimizer.step()
        return parameters, optimizer.state_dict()["state"]

    torch.testing.assert_close(train("tpu"), train("cpu"), check_device=False)


def test_autograd_notices_a_step_between_forward_and_backward():
    parameter = torch.ones(3, device="tpu", requires_grad=True)
    loss = parameter.square().sum()
    loss.backward(retain_graph=True)
    torch.optim.Adam([parameter]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class ReturnsItsLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, inputs, labels):
        return functional.cross_entropy(self.layers(inputs), labels)


def adam_every(period):
    def make(model):
        optimizer = torch.optim.Adam(model.parameters())

        def update(step):
            if step % period == period - 1:
                optimizer.step()
                optimizer.zero_grad()

        return update

    return make


def sgd_by_hand(model):
    @torch.no_grad()
    def update(_):
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
            parameter.grad = None

    return update


@pytest.mark.parametrize(
    "make_update",
    [adam_every(1), adam_every(4), sgd_by_hand],
    ids=["every step", "accumulating", "by hand"],
)
@pytest.mark.needs("backward_cuts")
def test_a_loop_that_reads_nothing_settles(make_update, no_garbage):
    def train(device):
        model = ReturnsItsLoss().to(device)
        update = make_update(model)
        footprints = []
        for step, (inputs, labels) in enumerate(batches(120)):
            batch = {"inputs": inputs, "labels": labels}
            model(**{name: value.to(device) for name, value in batch.items()}).backward()
            update(step)
            footprints.append(footprint())
        return weights(model), footprints

    launches = torch.tpu.stats()["launches"]
    trained, footprints = train(torch.device("tpu"))
    torch.testing.assert_close(trained, train("cpu")[0])
    assert footprints[-1] == footprints[23]
    assert torch.tpu.stats()["launches"] - launches >= 30


def test_slices_of_a_data_set_on_the_device_compile_nothing():
    def train(device):
        inputs, labels = (tensor.to(device) for tensor in batches(12).dataset.tensors)
        model = ReturnsItsLoss().to(device)
        update = adam_every(1)(model)
        compiles = []
        for start in 2 * list(range(0, len(inputs), 64)):
            model(inputs[start : start + 64], labels[start : start + 64]).backward()
            update(0)
            compiles.append(footprint()[0])
        return weights(model), compiles

    trained, compiles = train("tpu")
    torch.testing.assert_close(trained, train("cpu")[0])
    assert compiles[-1] == compiles[2]


@pytest.mark.parametrize("name", workloads.SMALL)
def test_benchmark_workloads_have_the_losses_of_the_cpu(name):
    steps = [workloads.prepare(name, device) for device in ("tpu", "cpu")]
    ours, expected = ([step() for _ in range(3)] for step in steps)
    assert ours == pytest.approx(expected, rel=1e-4)


SMALL = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(**SMALL, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
        transformers.LlamaConfig(**SMALL, intermediate_size=48, num_key_value_heads=2),
    ],
    ids=["gpt2", "llama"],
)
def test_language_models_have_the_losses_of_the_cpu(config):
    def train(device):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        losses = []
        for ids in torch.randint(96, (3, 2, 12)):
            loss = model(input_ids=ids.to(device), labels=ids.to(device)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    assert train("tpu") == pytest.approx(train("cpu"), rel=1e-5)


def test_a_seeded_run_with_dropout_repeats_bit_for_bit(run_script):
    script = """
        import torch
        torch.manual_seed(3)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()).to("tpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            model(torch.randn(4, 8, device="tpu")).square().mean().backward()
            optimizer.step()
        print([value.hex() for value in model[0].weight.flatten().tolist()])
    """
    assert run_script(script).stdout == run_script(script).stdout


def test_momentum_settles_at_the_second_step():
    model = ReturnsItsLoss().to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    texts = []
    for inputs, labels in batches(3):
        with torch.tpu.capture() as programs:
            optimizer.zero_grad()
            model(inputs.to("tpu"), labels.to("tpu")).backward()
            optimizer.step()
        texts.append([program.stablehlo() for program in programs])
    assert texts[1] == texts[2]


@pytest.mark.parametrize(
    ("settings", "programs"),
    [({}, 1), ({"nesterov": True, "weight_decay": 0.1}, 1), ({"dampening": 0.5}, 2)],
)
@pytest.mark.needs("setup_splits")
def test_the_first_step_with_momentum_is_the_program_of_all_others(settings, programs):
    def train(device):
        torch.manual_seed(0)
        model = torch.nn.Linear(5, 3).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, **settings)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 5).to(device)).square().sum().backward()
            optimizer.step()
        return optimizer.state_dict()["state"], model.state_dict()

    with torch.tpu.capture() as launched:
        ours = train("tpu")
    assert len({program.stablehlo() for program in launched}) == programs
    torch.testing.assert_close(ours, train("cpu"), check_device=False)


@pytest.mark.parametrize("source", ["cpu", "tpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_data_parallel_on_one_device(source, dtype):
    def program(model, device):
        x = torch.arange(6.0).view(2, 3).to(device, dtype).requires_grad_()
        y = model(x)
        return y, torch.autograd.grad(y.abs().sum(), [x, *model.parameters()])

    layer = torch.nn.Linear(3, 2, dtype=dtype)
    expected = program(layer, "cpu")
    actual = program(torch.nn.DataParallel(layer), source)
    assert actual[0].is_tpu and actual[1][0].device.type == source
    torch.testing.assert_close(actual, expected, check_device=False)
