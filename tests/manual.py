"""Checks that each link in the manual leads somewhere, and that each page links a term where it first uses it."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

GLOSSARY = Path("docs/glossary.md")
LINK = re.compile(r"\[([^\]]*)\]\(([^)\s]+)\)")
CODE = re.compile(r"```.*?```|`[^`\n]*`|<!--.*?-->", re.DOTALL)
# These pages define their terms themselves, or begin with a link to the glossary.
NO_TERMS = re.compile(r"glossary|reference/|CHANGELOG")


def blanked(pattern: re.Pattern[str], text: str) -> str:
    """Overwrites what matches, and leaves all other text in its place."""
    return pattern.sub(lambda found: re.sub(r"[^\n]", "_", found[0]), text)


def anchors(page: Path) -> set[str]:
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(target: str, start: Path) -> bool:
    name, _, anchor = target.partition("#")
    path = start.parent / name if name else start
    return path.exists() and (not anchor or anchor in anchors(path))


def broken_links(page: Path) -> Iterator[str]:
    for link in LINK.finditer(blanked(CODE, page.read_text())):
        if not link[2].startswith("https://") and not leads_somewhere(link[2], page):
            yield f"{page}: the link to {link[2]} leads nowhere"


def broken_mentions() -> Iterator[str]:
    """Messages, comments and examples name pages too."""
    command = ["git", "grep", "--untracked", "-IoE", r"docs/[a-z/-]+\.md(#[a-z0-9-]+)?", "--", ":!*.md"]
    for line in subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines():
        file, _, target = line.partition(":")
        if not leads_somewhere(target, Path("README.md")):
            yield f"{file}: {target} does not exist"


def unlinked_terms(page: Path) -> Iterator[tuple[str, re.Match[str]]]:
    """Gives each term whose first use on the page is neither a link nor, in italics, a definition."""
    prose = blanked(re.compile(r"^#.*|(?<=\])\([^)]*\)", re.MULTILINE), blanked(CODE, page.read_text()))
    explained = [span.span() for span in re.finditer(r"\[[^\]]*\]|(?<!\*)\*[^*\n]+\*(?!\*)", prose)]
    for term in re.findall(r"^### (.*)", GLOSSARY.read_text(), re.MULTILINE):
        first = re.search(rf"(?<![\w./-])(?<!API )(?<!resource ){term}(s|e?d)?(?![\w-])", prose, re.IGNORECASE)
        if first and not any(start < first.start() < end for start, end in explained):
            yield term, first


def pages() -> list[Path]:
    return [Path("README.md"), Path("CHANGELOG.md"), *sorted(Path("docs").rglob("*.md"))]


def main() -> int:
    faults = list(broken_mentions())
    for page in pages():
        faults += broken_links(page)
        if not NO_TERMS.search(str(page)):
            faults += [f'{page}: link the first "{use[0]}" to {GLOSSARY}' for _, use in unlinked_terms(page)]
    print(*faults, sep="\n", end="\n" if faults else "", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
