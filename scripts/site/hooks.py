"""Hooks for MkDocs. They add the pages that are made from the code, and quote the examples."""

import ast
import posixpath
import re
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))
from scripts.site import reference  # noqa: E402

EXAMPLES = sorted(f"scripts/examples/{each.name}" for each in ROOT.glob("scripts/examples/*.py"))
PAGES = {
    "README.md": "index.md",
    "tpu/README.md": "tpu.md",
    "LICENSE": "licence.md",
    "tests/ports/rules.py": "examples/rules.md",
} | {path: f"examples/{Path(path).stem}.md" for path in EXAMPLES}
"""Files outside docs/, and the page that each becomes."""

_LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#]+")
_QUOTATION = re.compile(r"^See (`.+`) in \[`(\w+\.py)`\]\(\S+\)\.$", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    contents = {page: _content(path) for path, page in PAGES.items()} | reference.pages()
    contents |= {f"examples/{Path(path).name}": (ROOT / path).read_text() for path in EXAMPLES}
    for page, content in contents.items():
        files.append(File.generated(config, page, content=content))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Links are written to work in the repository, and are here pointed at the pages."""
    own = page.file.src_uri
    origin = next((path for path, each in PAGES.items() if each == own), f"docs/{own}")

    def linked(match: re.Match) -> str:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(origin), match[0]))
        return posixpath.relpath(
            PAGES.get(path, path.removeprefix("docs/")), posixpath.dirname(own) or "."
        )

    if origin.endswith(".py"):
        return markdown
    if own.startswith("tutorials/"):
        markdown = markdown.replace("```\n\n```text\n", '```\n\n```text title="Output"\n')
    parts = re.split(r"(^```.*?^```)", markdown, flags=re.MULTILINE | re.DOTALL)
    parts[::2] = [_LINK.sub(linked, prose) for prose in parts[::2]]
    return _QUOTATION.sub(
        lambda match: quoted(match[2], re.findall(r"`(\w+)`", match[1])), "".join(parts)
    )


def _content(path: str) -> str:
    text = (ROOT / path).read_text()
    if path.endswith(".py"):
        name = Path(path).name
        download = f"[Download `{name}`]({name})\n\n" if path in EXAMPLES else ""
        return (
            f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n{download}````python\n{text}````\n"
        )
    return text if path.endswith(".md") else f"# Licence\n\n{text}"


def quoted(example: str, names: list[str]) -> str:
    """Returns the definitions that replace a tutorial's link to them, so that it holds no copy."""
    text = (ROOT / "scripts/examples" / example).read_text()
    lines, found = text.splitlines(), {}
    for node in ast.parse(text).body:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        name = (
            ast.unparse(node.targets[0])
            if isinstance(node, ast.Assign)
            else getattr(node, "name", "")
        )
        found[name] = "\n".join(lines[first - 1 : node.end_lineno])
    if missing := set(names) - found.keys():
        raise LookupError(f"A tutorial quotes {min(missing)}, which {example} does not define.")
    return "```python\n" + "\n\n\n".join(found[name] for name in names) + "\n```"
