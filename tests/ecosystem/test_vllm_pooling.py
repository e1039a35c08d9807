"""Models that embed and rank texts."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from torch.nn.functional import normalize

from tests.ecosystem.answers import PROMPTS, STORY, at_once
from tests.ecosystem.test_vllm import serving, steady

pytestmark = pytest.mark.long

WHOLE_TEXTS = "--max-num-batched-tokens=256"  # an encoder reads a text in one step


def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "*.txt"])


def output_of(kind, path, *texts):
    tokens = transformers.AutoTokenizer.from_pretrained(path)(*texts, return_tensors="pt")
    with torch.no_grad():
        return kind.from_pretrained(path, dtype="float32")(**tokens)[0][0]


def post(server, route, **body):
    return server.http.post(route, json={"model": "model", **body}).raise_for_status().json()


def embed(server, text, **others):
    return torch.tensor(
        post(server, "/v1/embeddings", input=text, **others)["data"][0]["embedding"]
    )


def check_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_an_encoder_gives_transformers_embeddings(tmp_path):
    path = download("sentence-transformers/all-MiniLM-L6-v2")
    means = [output_of(transformers.AutoModel, path, text).mean(0) for text in PROMPTS]
    with serving(tmp_path, path, WHOLE_TEXTS) as server, steady(server):
        check_close(
            at_once(lambda text: embed(server, text), PROMPTS), list(normalize(torch.stack(means)))
        )
        check_close(embed(server, PROMPTS[3], use_activation=False), means[3])
        too_long = server.http.post("/v1/embeddings", json={"model": "model", "input": STORY * 30})
        assert too_long.status_code == 400


def test_a_cross_encoder_gives_transformers_scores(tmp_path):
    path, query = download("cross-encoder/ms-marco-MiniLM-L6-v2"), "When did the ferry leave?"
    kind = transformers.AutoModelForSequenceClassification
    expected = torch.cat([output_of(kind, path, query, text) for text in PROMPTS])
    with serving(tmp_path, path, WHOLE_TEXTS) as server, steady(server):
        ranked = post(server, "/rerank", query=query, documents=PROMPTS)["results"]
    scores = [each["relevance_score"] for each in sorted(ranked, key=lambda each: each["index"])]
    check_close(torch.tensor(scores), expected)


def test_a_decoder_embeds_in_several_steps_and_cuts_dimensions(small_llama, tmp_path):
    words = ["--runner=pooling", '--hf-overrides={"is_matryoshka": true}']
    lasts = torch.stack([output_of(transformers.AutoModel, small_llama, x)[-1] for x in PROMPTS])
    with serving(tmp_path, small_llama, *words) as server, steady(server):
        check_close(at_once(lambda text: embed(server, text), PROMPTS), list(normalize(lasts)))
        check_close(embed(server, PROMPTS[15], dimensions=32), normalize(lasts[15, :32], dim=0))


def test_each_token_is_embedded_and_pairs_are_scored_by_token(small_llama, tmp_path):
    words = ["--runner=pooling", "--pooler-config.task=token_embed"]
    expected = [normalize(output_of(transformers.AutoModel, small_llama, x)) for x in PROMPTS]

    def ask(text):
        return torch.tensor(post(server, "/pooling", input=text)["data"][0]["data"])

    with serving(tmp_path, small_llama, *words) as server, steady(server):
        check_close(at_once(ask, PROMPTS), expected)
        (found,) = post(server, "/score", queries=PROMPTS[2], documents=PROMPTS[15])["data"]
    check_close(torch.tensor(found["score"]), (expected[2] @ expected[15].T).amax(1).sum())
