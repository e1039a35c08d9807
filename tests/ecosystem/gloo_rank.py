"""Runs a script as a rank on PyTorch's own Gloo, and ends without shutting the interpreter down.

Gloo's worker lets go of a collective's tensors after the caller has gone on. If the interpreter is
shutting down by then, the process aborts, whether or not its process group was destroyed.
"""

import os
import runpy
import sys
from pathlib import Path

del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
sys.stdout.flush()
sys.stderr.flush()
os._exit(0)
