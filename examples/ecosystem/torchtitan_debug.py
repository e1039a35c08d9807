"""Runs TorchTitan's own trainer on a debug model, with a tokenizer and text that are made here.

    torchrun --nproc-per-node 2 torchtitan_debug.py --module llama3 --config llama3_debugmodel

Any other option of TorchTitan's may follow, such as --parallelism.tensor_parallel_degree 2.
"""

import json
import sys
import tempfile
from pathlib import Path

import tokenizers
from torchtitan import train

with tempfile.TemporaryDirectory() as folder:
    sums = [" ".join(f"{n} + {k} = {n + k} ;" for k in range(n % 7 + 2)) for n in range(500)]
    (data := Path(folder, "data")).mkdir()
    (data / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in sums))
    words = ["<s>", "</s>", "+", "=", ";", *map(str, range(600))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: i for i, x in enumerate(words)}, ";")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    sizes = "--training.seq_len 128 --training.local_batch_size 2 --training.steps 5 --debug.seed 0"
    # Its default, spmd_types, cannot shard with PyTorch 2.13's FSDP2 on any device.
    backend = ["--parallelism.spmd_backend", "partial_dtensor"]
    sys.argv[5:5] = [
        *sizes.split(),
        *backend,
        "--hf_assets_path",
        folder,
        "--dataloader.dataset_path",
        str(data),
    ]
    train.main()
