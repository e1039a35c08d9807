"""`torchtpu mcp`: tools and skills for coding assistants."""

import argparse
import shutil
from pathlib import Path

SKILLS = Path(__file__).with_name("skills")


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    command = commands.add_parser("mcp", help="serve tools to a coding assistant, over stdio")
    add = command.add_argument
    add(
        "--root",
        type=Path,
        default=Path(),
        metavar="FOLDER",
        help="the only one whose code may run",
    )
    add("--write-skills", type=Path, metavar="FOLDER", help="copy the skill files there, and end")
    command.set_defaults(run=_run)


def _run(root: Path, write_skills: Path | None) -> int:
    if write_skills:
        for skill in sorted(SKILLS.iterdir()):
            is_there = (write_skills / skill.name).exists()
            if not is_there:
                shutil.copytree(skill, write_skills / skill.name)
            print(f"{write_skills / skill.name}: {'left as it was' if is_there else 'written'}")
        return 0
    if not root.is_dir():
        raise RuntimeError(f"there is no folder {root}")
    try:
        from torchtpu._agents import server
    except ModuleNotFoundError as error:
        raise ImportError(
            f'{error}. The server needs the extra: pip install "torchtpu[mcp]"'
        ) from None
    server.build(root.resolve()).run("stdio")
    return 0
