# docker build --file examples/llm-d/Dockerfile --tag torchtpu-vllm .
FROM python:3.11
COPY . /torchtpu
WORKDIR /torchtpu
RUN make vllm-environment
ENTRYPOINT ["build/ecosystem/serving/bin/python", "-m", "vllm.entrypoints.cli.main", "serve"]
