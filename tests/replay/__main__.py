"""Shows how a change alters the programs, cuts and counts of a fixed set of jobs."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .jobs import JOBS

ROOT = Path(__file__).parents[2]


def record(job, folder):
    """Writes the job's counts, and its programs under their numbers alone."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as dump, (folder / "counts.json").open("w") as counts:
        settings = {"DUMP": dump, "CACHE_DIR": "off", "PLATFORM": "cpu"}
        variables = os.environ | {f"TORCH_TPU_{name}": value for name, value in settings.items()}
        command = [sys.executable, "-m", "tests.replay.jobs", job]
        subprocess.run(command, cwd=ROOT, env=variables, stdout=counts, check=True)
        for path in Path(dump).iterdir():
            # The first line names a place in the source, which any edit may move.
            (folder / f"{path.name[:4]}.mlir").write_text(path.read_text().partition("\n")[2])


def compare(before, after):
    """Prints the differences in full, and tells whether there are any."""
    return subprocess.run(["diff", "-ruN", before, after]).returncode != 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"some of {', '.join(JOBS)}")
    parser.add_argument("--save", action="store_true", help="keep this run to compare with")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/replay")
    options = parser.parse_args()
    jobs = options.jobs or list(JOBS)
    saved, latest = options.folder / "saved", options.folder / "latest"
    for job in jobs:
        if job not in JOBS:
            parser.error(f"there is no job {job!r}. Use some of: {', '.join(JOBS)}")
        if not options.save and not (saved / job).is_dir():
            parser.error(f"{job} has no saved run. Run with --save before making the change.")
    changed = []
    for job in jobs:
        record(job, (saved if options.save else latest) / job)
        if not options.save and compare(saved / job, latest / job):
            changed.append(job)
    if changed:
        sys.exit(f"Changed: {', '.join(changed)}")
    print("Saved." if options.save else "No job has changed.")


main()
