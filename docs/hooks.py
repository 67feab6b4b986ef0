"""MkDocs hooks that add the repository's top-level pages, its notebooks and the API reference."""

from __future__ import annotations

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

REPOSITORY = Path(__file__).parents[1]
TOP_LEVEL_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {
        # On the site, these pages are in the same directory as those of docs/.
        name: (REPOSITORY / name).read_text("utf-8").replace("](docs/", "](")
        for name in TOP_LEVEL_PAGES
    }
    (reference,) = (section["Reference"] for section in config.nav if "Reference" in section)
    for entry in reference:
        ((module, uri),) = entry.items()
        pages[uri] = f"# {module}\n\n::: {module}\n"
    for uri, content in pages.items():
        files.append(
            File.generated(config, uri, content=content, inclusion=InclusionLevel.INCLUDED)
        )
    for path in sorted(REPOSITORY.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    return files
