"""Answers two questions with vLLM's own engine. With no TPU, set TORCH_TPU_PLATFORM=cpu."""

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    engine = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        max_model_len=512,
        max_num_seqs=4,
        max_num_batched_tokens=64,
    )
    questions = [
        [{"role": "user", "content": text}] for text in ("Name a river.", "What do bees make?")
    ]
    for answer in engine.chat(questions, SamplingParams(temperature=0, max_tokens=24)):
        print(answer.outputs[0].text)
