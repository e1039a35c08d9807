"""Searches the manual, section by section."""

import contextlib
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_FOLDERS = (_PACKAGE / "manual", _PACKAGE.parent.parent / "docs")  # a wheel's, and a checkout's
_MAX_CHARACTERS = 4000


def _sections() -> Iterator[tuple[str, str, str]]:
    for page in sorted(next(filter(Path.is_dir, _FOLDERS)).glob("*.md")):
        for section in re.split(r"^(?=##+ )", page.read_text(encoding="utf-8"), flags=re.MULTILINE):
            heading, _, text = section.partition("\n")
            yield page.name, heading.lstrip("# "), text.strip()


def search(query: str, limit: int) -> list[dict[str, str]]:
    """The best first."""
    terms = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query))
    with contextlib.closing(sqlite3.connect(":memory:")) as index:
        index.execute(
            "CREATE VIRTUAL TABLE manual USING fts5(page, heading, text, tokenize=porter)"
        )
        index.executemany("INSERT INTO manual VALUES (?, ?, ?)", _sections())
        ranked = "SELECT * FROM manual(?) ORDER BY bm25(manual, 2, 4, 1) LIMIT ?"
        rows = index.execute(ranked, (terms, limit)).fetchall() if terms else []
    return [
        {"page": page, "heading": heading, "text": text[:_MAX_CHARACTERS]}
        for page, heading, text in rows
    ]
