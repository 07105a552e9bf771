"""MkDocs hooks that add what lies outside docs/: the README, and the files that pages link to.

Links are written to work in a checkout. Here they are turned to the pages that stand for them.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
DOCS, README = ROOT / "docs", ROOT / "README.md"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
LANGUAGES = {".py": "python", ".yaml": "yaml", ".sbatch": "bash"}


def targets(markdown: str, folder: Path) -> set[Path]:
    return {(folder / link).resolve() for link in LINK.findall(markdown)}


def page_of(path: Path) -> str:
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"source/{path.relative_to(ROOT).as_posix()}.md"


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in LANGUAGES)


def source_page(path: Path) -> str:
    head = f"# {path.relative_to(ROOT).as_posix()}\n\n"
    if path.is_dir():
        links = (f"- [{file.name}]({path.name}/{file.name}.md)\n" for file in files_in(path))
        return head + "".join(links)
    return f"{head}````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text('utf-8')}````\n"


def on_files(files, config):
    """A file that is missing gets no page, so the link to it fails the build."""
    pages = [README, *DOCS.glob("*.md")]
    linked = set().union(*(targets(page.read_text("utf-8"), page.parent) for page in pages))
    outside = {path for path in linked - {README} if path.exists() and DOCS not in path.parents}
    outside |= {file for path in outside if path.is_dir() for file in files_in(path)}
    files.append(File.generated(config, page_of(README), content=README.read_text("utf-8")))
    for path in sorted(outside):
        files.append(File.generated(config, page_of(path), content=source_page(path)))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("source/"):
        return markdown
    folder = ROOT if page.file.src_uri == page_of(README) else DOCS
    return LINK.sub(lambda link: page_of((folder / link[0]).resolve()), markdown)
