"""The `torchtpu` command."""

import argparse
import os
import sys

from torchtpu import _agents, _cache, _info, _launcher, _scripts, _selftest, _trial


def main() -> int:
    os.environ.pop("TORCH_TPU_REDIRECT", None)  # a script under `torchtpu run` may have started us
    parser = argparse.ArgumentParser("torchtpu", description="Tools of PyTorch's TPU back end.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    info = commands.add_parser("info", help="show versions, devices and faults of the set-up")
    info.set_defaults(run=_info.run)
    _selftest.add_command(commands)
    _scripts.add_command(commands)
    _launcher.add_command(commands)
    _cache.add_commands(commands)
    _trial.add_commands(commands)
    _agents.add_command(commands)
    arguments = vars(parser.parse_args())
    try:
        return int(arguments.pop("run")(**arguments))
    except (RuntimeError, ValueError, OSError, ImportError) as error:
        print(f"torchtpu: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
