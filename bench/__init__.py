"""Times torchtpu beside its peers, and scores its programs for a TPU. See docs/performance.md."""

import os

os.environ.setdefault("TORCH_TPU_FALLBACK", "error")  # no figure may come from PyTorch's kernels
