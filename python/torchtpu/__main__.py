"""The `torchtpu` command."""

import argparse
import sys

from torchtpu import _cache, _info


def main() -> int:
    parser = argparse.ArgumentParser("torchtpu", description="Tools of PyTorch's TPU back end.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    info = commands.add_parser("info", help="show versions, devices and faults of the set-up")
    info.set_defaults(run=_info.run)
    _cache.add_commands(commands)
    arguments = vars(parser.parse_args())
    return int(arguments.pop("run")(**arguments))


if __name__ == "__main__":
    sys.exit(main())
