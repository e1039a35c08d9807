"""What torchrun starts: FSDP2 training with a checkpoint, after which rank 1 may be killed once."""

import json
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import checkpoint

from tests.distributed import training
from tests.quick_compiles import use_quick_compiles

SAVED_STEP = 3


def main(folder, kills):
    use_quick_compiles()
    dist.init_process_group("tpu_dist", timeout=timedelta(seconds=120))
    device = torch.device("tpu", int(os.environ["LOCAL_RANK"]))
    trainer = training.fsdp2(training.make_model("llama", 2).to(device), False)
    record, losses = folder / "losses.json", []
    if record.exists():
        trainer.load(folder / "saved")
        losses = json.loads(record.read_text())
        (folder / "resumed").write_text(str(len(losses)))
    dist.barrier()
    for step in range(len(losses), training.STEPS):
        dist.all_reduce(loss := trainer.step(step), dist.ReduceOp.AVG)
        losses.append(loss.item())
        if dist.get_rank() == 0 and len(losses) in (SAVED_STEP, training.STEPS):
            record.write_text(json.dumps(losses))
        if len(losses) == SAVED_STEP:
            checkpoint.save(trainer.state(), checkpoint_id=folder / "saved")
            if kills and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), "kill" in sys.argv)
