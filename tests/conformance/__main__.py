"""Runs PyTorch's op_db, module_db and optim_db on the device and compares with the CPU."""

import gc
import os

os.environ.setdefault("TORCH_TPU_CACHE_DIR", "off")  # a sweep would flood the user's cache
os.environ.setdefault("TORCH_TPU_BOUNDS", "off")
os.environ.setdefault("TORCH_TPU_DISABLE", "blocks,quick_compiles")  # so that --optimize means it

# Importing PyTorch's databases makes millions of objects, and none of them is garbage.
gc.disable()

from .command import main  # noqa: E402

raise SystemExit(main())
