# docker build --file examples/llm-d/Dockerfile --tag torchtpu-vllm .
FROM python:3.11
RUN pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
RUN pip install cmake ninja scikit-build-core xla-cpu-pjrt==0.0.1
COPY . /torchtpu
RUN pip install --no-build-isolation "/torchtpu[tpu]"
RUN torchtpu serve --install-dir /engines --install-only
ENTRYPOINT ["torchtpu", "serve", "--install-dir", "/engines"]
