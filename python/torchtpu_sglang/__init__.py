"""The "tpu" device as a platform of SGLang. It lies outside `torchtpu` for the reason that
`torchtpu_vllm` does."""


def platform() -> str | None:
    import torch

    return "torchtpu_sglang._platform.TpuPlatform" if "tpu" in vars(torch) else None


def register_hooks() -> None:
    if platform():
        from torchtpu_sglang import _hooks

        _hooks.register()
