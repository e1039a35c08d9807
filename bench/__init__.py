"""Times torchtpu beside PyTorch's CPU and Google's torch-tpu. See docs/performance.md."""
