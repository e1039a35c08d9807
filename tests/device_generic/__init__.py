"""PyTorch's own device-generic tests, run for "tpu" from a folder that the user names."""
