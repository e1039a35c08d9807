"""What any serving engine must answer."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import transformers

STORY = "The ferry left the harbour at nine, and the gulls followed it as far as the old light. "
PROMPTS = [f"{n} " + (STORY * 9)[: 3 + 2 * n * n] for n in range(16)]


@functools.cache
def reference(path):
    """Only the plain form of attention caps its scores."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    return tokenizer, load(path, dtype="float32", attn_implementation="eager")


@functools.cache
def greedy_text(path, prompt, count=8, **others):
    tokenizer, model = reference(path)
    given = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**given, max_new_tokens=count, do_sample=False, **others)
    return tokenizer.decode(tokens[0, given.input_ids.size(1) :], skip_special_tokens=True)


def at_once(function, items):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


def check_greedy_texts(server, path):
    """A random model may end with part of a character, which an engine may hold back."""
    expected = [greedy_text(path, prompt).rstrip("\ufffd") for prompt in PROMPTS]
    for stream in (False, True):
        texts = at_once(functools.partial(server.complete, stream=stream), PROMPTS)
        found = [text.rstrip("\ufffd") for text in texts]
        assert found == expected, [x for x in zip(found, expected, strict=True) if x[0] != x[1]]


def check_steady(server, statistics):
    """200 mixed requests compile nothing, and leave memory flat."""
    ways = [
        {},
        {"temperature": 0.7},
        {"temperature": 1, "top_k": 5},
        {"logprobs": 2},
        {"presence_penalty": 1},
    ]

    def ask(seed):
        draw = random.Random(seed)
        prompt = [draw.randrange(9, 9000) for _ in range(draw.randint(1, 40))]
        server.complete(prompt, draw.randint(1, 4), **draw.choice(ways))

    held = []
    for half in (range(100), range(100, 200)):
        at_once(ask, half)
        server.complete("A", 2)
        held.append(statistics(server)["bytes"])
    assert statistics(server)["compiles"] == server.at_first["compiles"] > 0
    assert held[0] == held[1]
