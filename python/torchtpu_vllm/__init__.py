"""The "tpu" device as a platform of vLLM. It lies outside `torchtpu`, because importing that opts
in to the device, and vLLM imports every plugin on every machine."""


def platform() -> str | None:
    import torch

    return "torchtpu_vllm._platform.TpuPlatform" if "tpu" in vars(torch) else None
