"""Each of PyTorch's parallel strategies, training a small language model on fixed batches."""

import functools

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import checkpoint, pipelining
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel

FAMILIES = {"llama": transformers.LlamaForCausalLM, "qwen": transformers.Qwen3ForCausalLM}
# Each of these divides by 2, 3 and 4.
BATCH, LENGTH, VOCABULARY, HEADS = 12, 12, 36, 12
STEPS, WARM_STEPS = 8, 5


def make_model(family, layers, width=24):
    kind = FAMILIES[family]
    config = kind.config_class(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        head_dim=4,
        use_cache=False,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    return kind(config)


def batch_for(step):
    generator = torch.Generator().manual_seed(step % 2)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_optimizer(model):
    # With a smaller epsilon, gradients that are only rounding noise would move weights.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


@functools.cache
def single_process_losses(family, layers):
    model = make_model(family, layers)
    optimizer, losses = make_optimizer(model), []
    for step in range(STEPS):
        inputs, targets = batch_for(step)
        loss = loss_of(model(inputs).logits, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


class Stage(nn.Module):
    """Some of a model's layers; with all of them, the model."""

    def __init__(self, whole, index=0, count=1):
        super().__init__()
        each = len(whole.model.layers) // count
        self.embed = whole.model.embed_tokens if index == 0 else nn.Identity()
        self.rotary = whole.model.rotary_emb
        self.layers = whole.model.layers[index * each : (index + 1) * each]
        is_last = index == count - 1
        self.head = nn.Sequential(*([whole.model.norm, whole.lm_head] if is_last else []))

    def forward(self, x):
        x = self.embed(x)
        angles = self.rotary(x, torch.arange(LENGTH, device=x.device)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return self.head(x)


class Trainer:
    """`share` is this rank's part of the batch, and how many parts there are."""

    def __init__(self, model, share=(0, 1), forward=None):
        self.model, self.share = model, share
        self.forward = forward or (lambda inputs: model(inputs).logits)
        self.optimizer = make_optimizer(model)

    def backward(self, inputs, targets, peek):
        loss = loss_of(self.forward(inputs), targets)
        peek(loss)
        loss.backward()
        return loss.detach()

    def step(self, step, peek=lambda loss: None):
        index, count = self.share
        batch = (x.chunk(count)[index].to("tpu") for x in batch_for(step))
        loss = self.backward(*batch, peek)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def state(self):
        return dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))

    def load(self, folder):
        checkpoint.load(saved := self.state(), checkpoint_id=folder)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"]
        )


def whole_share():
    return dist.get_rank(), dist.get_world_size()


def compile_layers(model, compiles):
    for layer in model.model.layers if compiles else []:
        layer.compile()
    return model


def ddp(model, compiles):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1 << 14  # so that Dynamo splits so small a model by buckets
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.02)
    return Trainer(torch.compile(wrapped) if compiles else wrapped, whole_share())


def fsdp1(model, compiles):
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    wrapped = FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("tpu"), use_orig_params=compiles
    )
    return Trainer(torch.compile(wrapped) if compiles else wrapped, whole_share())


def shard_fully(model, mesh=None):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(model, compiles):
    return Trainer(shard_fully(compile_layers(model, compiles)), whole_share())


def split_tensors(model, mesh, by_sequence=False):
    between = Shard(1) if by_sequence else Replicate()
    plan = {
        **{f"self_attn.{name}_proj": parallel.ColwiseParallel() for name in "qkv"},
        **{f"mlp.{name}_proj": parallel.ColwiseParallel() for name in ("gate", "up")},
        "self_attn.o_proj": parallel.RowwiseParallel(output_layouts=between),
        "mlp.down_proj": parallel.RowwiseParallel(output_layouts=between),
    }
    if by_sequence:
        plan |= {
            "input_layernorm": parallel.SequenceParallel(),
            "post_attention_layernorm": parallel.SequenceParallel(),
            "self_attn": parallel.PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": between},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            ),
            "mlp": parallel.PrepareModuleInput(
                input_layouts=between, desired_input_layouts=Replicate()
            ),
        }
    for layer in model.model.layers:
        if hasattr(layer.self_attn, "q_norm"):  # each rank has the gradient of only its own heads
            by_head = parallel.SequenceParallel(sequence_dim=2, use_local_output=True)
            plan |= {"self_attn.q_norm": by_head, "self_attn.k_norm": by_head}
        parallel.parallelize_module(layer, mesh, plan)
    ends = {
        "model.embed_tokens": parallel.RowwiseParallel(
            input_layouts=Replicate(), output_layouts=between
        ),
        "lm_head": parallel.ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    if by_sequence:
        ends["model.norm"] = parallel.SequenceParallel()
    return parallel.parallelize_module(model, mesh, ends)


class MixedTrainer(Trainer):
    """PyTorch's foreach ops take either DTensors or plain tensors."""

    def __init__(self, model, **options):
        super().__init__(model, **options)
        groups = {}
        for parameter in model.parameters():
            groups.setdefault(type(parameter), []).append(parameter)
        settings = {name: self.optimizer.defaults[name] for name in ("lr", "eps")}
        self.optimizer = torch.optim.AdamW([{"params": g} for g in groups.values()], **settings)


def tensor_parallel(model, compiles, by_sequence=False):
    mesh = init_device_mesh("tpu", (dist.get_world_size(),))
    model = compile_layers(split_tensors(model, mesh, by_sequence), compiles)
    return MixedTrainer(model, forward=Stage(model))


def two_dimensions(model, compiles):
    mesh = init_device_mesh("tpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model = shard_fully(compile_layers(split_tensors(model, mesh["tp"]), compiles), mesh["dp"])
    return Trainer(model, (mesh["dp"].get_local_rank(), mesh["dp"].size()))


class Pipeline(Trainer):
    def __init__(self, model, compiles, schedule):
        rank, size = whole_share()
        super().__init__(Stage(compile_layers(model, compiles), rank, size))
        stage = pipelining.PipelineStage(self.model, rank, size, torch.device("tpu"))
        self.schedule = schedule(stage, 4, loss_fn=loss_of)

    def backward(self, inputs, targets, peek):
        rank, size = whole_share()
        losses = []
        if rank < size - 1:
            self.schedule.step(*[inputs][: rank == 0])
            peek(next(self.model.parameters()).grad.sum())
            return None
        self.schedule.step(target=targets, losses=losses)
        return torch.stack(losses).mean().detach()


STRATEGIES = {
    "ddp": ddp,
    "fsdp1": fsdp1,
    "fsdp2": fsdp2,
    "tensor": tensor_parallel,
    "sequence": functools.partial(tensor_parallel, by_sequence=True),
    "2d": two_dimensions,
    "gpipe": functools.partial(Pipeline, schedule=pipelining.ScheduleGPipe),
    "1f1b": functools.partial(Pipeline, schedule=pipelining.Schedule1F1B),
}


def layers_for(strategy, size):
    return size if strategy in ("gpipe", "1f1b") else 2


def look_closely(loss):
    """What only rank 0 does: it reads a value in mid-step, and works on tensors of its own."""
    assert (torch.ones(3, 3, device="tpu") * loss.detach()).sum().isfinite()


def train(strategy, family, compiles=False, diverges=True):
    """Returns this rank's losses, and its counters for the steady steps."""
    torch.compiler.reset()
    model = make_model(family, layers_for(strategy, dist.get_world_size())).to("tpu")
    trainer, losses = STRATEGIES[strategy](model, compiles), []
    for step in range(STEPS):
        if step == WARM_STEPS:
            torch.tpu.reset_stats()
        is_curious = diverges and dist.get_rank() == 0 and step % 2
        loss = trainer.step(step, *[look_closely][:is_curious])
        losses.append(None if loss is None else loss.item())
    return losses, torch.tpu.stats()
