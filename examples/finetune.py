"""Fine-tunes distilgpt2 on a text. It is an ordinary PyTorch script, whose device is "tpu"."""

import argparse
import importlib
import itertools
import json
import re
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers
from torch.utils.data import DataLoader

MODEL = "distilbert/distilgpt2"
LAYERS = 6  # in all else it has the default sizes of GPT2Config
MAX_CHARACTERS = 2_000_000
MAX_HELD_OUT_BATCHES = 4
PROMPT_TOKENS = 6
SAMPLE_TOKENS = 22

# Short Western texts fit several code pages equally well, so only the commonest is a candidate.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


BYTES_AS_TOKENS = Tokenizer(
    lambda text: list(text.encode()),
    lambda tokens: bytes(min(token, 255) for token in tokens).decode(errors="replace"),
)


class InputError(Exception):
    """Something that the user can put right."""


def python_manual() -> str:
    """The prose of the language reference that ships with Python, each paragraph once."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return "\n".join(dict.fromkeys(part for part in paragraphs if part.endswith(".")))


def guess_encoding(data: bytes) -> str:
    from charset_normalizer import from_bytes  # only --text needs it

    # The default threshold takes a short text with many accents for noise.
    match = from_bytes(data, threshold=0.6, cp_isolation=ENCODINGS).best()
    return match.encoding.replace("_", "-") if match else "utf-8"


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    chosen = encoding or guess_encoding(data)
    try:
        text = data.decode(chosen)
    except LookupError:
        raise InputError(f"there is no text encoding named {chosen}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"line {line} of {path} is not {chosen} text. If the file is plain text, name its "
            "encoding with --encoding."
        ) from None
    text = text.replace("\ufeff", "").rstrip("\0\x1a")
    if "\0" in text:
        raise InputError(f"{path} is not a plain text file")
    if not text.strip():
        raise InputError(f"{path} has no text in it")
    if chosen != "utf-8" and not encoding:
        print(f"Reading {path} as {chosen}; --encoding names another.", file=sys.stderr)
    lines = re.split(r"\r{0,2}\n|\r", unicodedata.normalize("NFC", text).rstrip())
    return "".join(line.rstrip() + "\n" for line in lines)


def split_tokens(tokens: list[int], batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of tokens to train on, and whole batches of rows from the text's end to hold out."""
    rows = len(tokens) // length
    if rows < 2 * batch:
        raise InputError(
            f"the text is too short: it has {len(tokens)} tokens, and a batch to train on and one "
            f"to hold out need {2 * batch * length}. Use more text, or lower --batch or --length."
        )
    table = torch.tensor(tokens[: rows * length]).view(rows, length)
    held_out = batch * min(max(rows // (10 * batch), 1), MAX_HELD_OUT_BATCHES)
    return table[:-held_out], table[-held_out:]


def load_model(
    device: torch.device, dropout: bool, pretrained: bool = True
) -> transformers.PreTrainedModel:
    rates = {} if dropout else {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    if pretrained:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False, **rates)
    else:
        config = transformers.GPT2Config(n_layer=LAYERS, use_cache=False, **rates)
        model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model.to(device)


def load(options: argparse.Namespace) -> tuple[transformers.PreTrainedModel, Tokenizer, str]:
    """The model, its tokenizer, and which weights it has."""
    if options.weights != "random":
        try:
            own = transformers.AutoTokenizer.from_pretrained(MODEL)
            tokenizer = Tokenizer(lambda text: own(text, verbose=False).input_ids, own.decode)
            return load_model(options.device, options.dropout), tokenizer, "pretrained"
        except OSError as error:
            problem = f"cannot fetch {MODEL} from the Hugging Face hub: {error}"
            if options.weights == "pretrained":
                raise InputError(problem) from None
            print(f"Going on with random weights: {problem}", file=sys.stderr)
    torch.manual_seed(0)
    return load_model(options.device, options.dropout, pretrained=False), BYTES_AS_TOKENS, "random"


def train(
    model: transformers.PreTrainedModel, rows: torch.Tensor, steps: int, batch: int
) -> Iterator[float]:
    """Takes the steps one at a time, and yields the loss of each."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, weight_decay=0.01)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    order = torch.Generator().manual_seed(0)
    loader = DataLoader(rows, batch, shuffle=True, drop_last=True, generator=order)
    model.train()
    for tokens in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        tokens = tokens.to(model.device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()


@torch.no_grad()
def evaluate(model: transformers.PreTrainedModel, rows: torch.Tensor, batch: int) -> float:
    model.eval()
    batches = (tokens.to(model.device) for tokens in rows.split(batch))
    losses = [model(input_ids=tokens, labels=tokens).loss.item() for tokens in batches]
    return sum(losses) / len(losses)


def sample(model: transformers.PreTrainedModel, prompt: torch.Tensor) -> list[int]:
    """The prompt's tokens, and those that the model goes on with."""
    tokens = prompt[None].to(model.device)
    generated = model.eval().generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=True,
        top_k=20,
        min_new_tokens=SAMPLE_TOKENS,
        max_new_tokens=SAMPLE_TOKENS,
        use_cache=True,
        pad_token_id=model.config.eos_token_id,
    )
    return generated[0].tolist()


def finetune(options: argparse.Namespace) -> None:
    text = read_text(options.text, options.encoding) if options.text else python_manual()
    if len(text) > MAX_CHARACTERS:
        print(f"Using the first {MAX_CHARACTERS:,} characters of the text.")
    torch.manual_seed(0)
    model, tokenizer, weights = load(options)
    tokens = tokenizer.encode(text[:MAX_CHARACTERS])
    training, held_out = split_tokens(tokens, options.batch, options.length)

    name = MODEL if weights == "pretrained" else f"{MODEL} with random weights"
    source = options.text or "Python's language reference"
    print(f"Fine-tuning {name} on {source} ({len(tokens):,} tokens), device {model.device}")
    before = evaluate(model, held_out, options.batch)
    print(f"held-out loss {before:.4f}", flush=True)

    losses = []
    start = time.perf_counter()
    for step, loss in enumerate(train(model, training, options.steps, options.batch), 1):
        seconds, start = time.perf_counter() - start, time.perf_counter()
        losses.append(loss)
        print(f"step {step:3}/{options.steps}  loss {loss:.4f}  {seconds:5.2f} s", flush=True)

    quarter = max(options.steps // 4, 1)
    first, last = sum(losses[:quarter]) / quarter, sum(losses[-quarter:]) / quarter
    print(f"training loss {first:.4f} -> {last:.4f} (means of the first and last {quarter} steps)")
    after = evaluate(model, held_out, options.batch)
    print(f"held-out loss {before:.4f} -> {after:.4f}")
    if options.save:
        figures = {"weights": weights, "losses": losses, "held_out": [before, after]}
        options.save.write_text(json.dumps(figures) + "\n")
    if options.device.type == "tpu":
        counts = torch.tpu.stats()
        print(
            f"{counts['ops']:,} ops ran in {counts['launches']} launches of {counts['compiles']} "
            f"programs on {torch.tpu.get_device_name()}; CPU fallbacks: {counts['fallbacks'] or 0}"
        )
    print("A sample, which starts from held-out text:", flush=True)
    print(tokenizer.decode(sample(model, held_out[0, :PROMPT_TOKENS])))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's reference)")
    parser.add_argument("--encoding", help="the file's encoding (default: detect it)")
    parser.add_argument("--device", default="tpu", help="default: tpu")
    parser.add_argument("--steps", type=int, default=40, help="default: 40")
    parser.add_argument("--batch", type=int, default=4, help="rows in a batch (default: 4)")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row (default: 64)")
    parser.add_argument("--no-dropout", dest="dropout", action="store_false", help="dropout off")
    parser.add_argument(
        "--weights",
        choices=("auto", "pretrained", "random"),
        default="auto",
        help="random ones download nothing, and read the text as bytes (default: auto, which "
        "takes them only if the hub cannot be reached)",
    )
    parser.add_argument("--save", type=Path, help="write the losses to this JSON file")
    options = parser.parse_args()
    if options.save and (options.save.is_dir() or not options.save.parent.is_dir()):
        parser.error(f"--save should name a file in a folder that exists, not {options.save}")
    if options.steps < 1 or options.batch < 1 or not 2 <= options.length <= 1024:
        parser.error("--steps and --batch must be at least 1, and --length from 2 to 1024")
    if options.device.startswith("tpu"):
        # Beside a GPU the device is not registered by itself. A run on that GPU must do without
        # it, since PyTorch has one accelerator at a time.
        importlib.import_module("torchtpu")
    try:
        options.device = torch.device(options.device)
    except RuntimeError:
        parser.error(f"--device should be a device such as tpu or cpu, not {options.device!r}")
    return options


if __name__ == "__main__":
    try:
        finetune(parse_options())
    except InputError as error:
        sys.exit(f"error: {error}")
