"""Fine-tunes a small Llama with transformers' Trainer, or with TRL and LoRA. Also under
torchrun."""

import argparse
import json

import datasets
import peft
import torch
import transformers
import trl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--cpu", action="store_true")
parser.add_argument("--dropout", type=float, default=0)
parser.add_argument("--resume", metavar="CHECKPOINT")
parser.add_argument("--output", default="build/hugging_face")


def make_trainer(options: argparse.Namespace) -> transformers.Trainer:
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=options.dropout,
    )
    model = transformers.LlamaForCausalLM(config)
    sums = [list(f"{n:3} + {n:3} = {2 * n:3}".encode()) for n in range(256)]
    data = datasets.Dataset.from_dict({"input_ids": sums, "labels": sums})
    settings = {
        "output_dir": options.output,
        "use_cpu": options.cpu,
        "bf16": options.bf16,
        "max_steps": 8,
        "save_steps": 4,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "disable_tqdm": True,
    }
    if not options.lora:
        return transformers.Trainer(
            model, transformers.TrainingArguments(**settings), train_dataset=data
        )
    adapter = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    return trl.SFTTrainer(
        peft.get_peft_model(model, adapter),
        trl.SFTConfig(**settings),
        train_dataset=data,
        processing_class=transformers.ByT5Tokenizer(),
    )


if __name__ == "__main__":
    given = parser.parse_args()
    trainer = make_trainer(given)
    trainer.train(given.resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    total = torch.stack([weight.sum() for weight in trainer.model.parameters()]).sum()
    print(json.dumps({"losses": losses, "weights": total.item()}))
