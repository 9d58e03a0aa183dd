"""The site's files, and the entries of its API reference."""

import ast
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_PATTERNS = (
    *("*.md", "LICENSE", "docs/**/*.md", "docs/**/*.png", "analysis/**/*.*"),
    *("activations/README.md", "probes/README.md", "probes/*.py"),
)
_SECTIONS = {
    "Discovery": ("discovery",),
    "Tables and priors": ("data", "priors", "io"),
    "Models": ("models", "testing"),
    "Caches and streams": ("activations",),
    "Probes": ("probes", "training"),
    "Scores and baselines": ("metrics", "baselines"),
    "Sparse autoencoders": ("sae",),
    "Studies": ("analysis",),
    "Errors and progress": ("errors", "progress"),
}
_RETURNED_TYPES = ("discovery.result.Discovery", "analysis.results.Results")  # not exported


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Lay the site out like the repository, so that a relative link works in both."""
    root = Path(config.config_file_path).parent
    paths = sorted(path.relative_to(root) for pattern in _PATTERNS for path in root.glob(pattern))
    pages = [File(str(p), str(root), config.site_dir, config.use_directory_urls) for p in paths]
    return Files([*(file for file in files if file.src_dir != config.docs_dir), *pages])


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, **_: Any) -> str:
    """Append an entry for each exported name to the reference."""
    if page.file.src_uri != "docs/reference.md":
        return markdown
    stub = Path(config.config_file_path).parent / "probekit" / "__init__.pyi"
    paths = [
        ".".join(filter(None, [statement.module, alias.name]))
        for statement in ast.parse(stub.read_text(encoding="utf-8")).body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    ]
    titles = {package: title for title, packages in _SECTIONS.items() for package in packages}
    sections = {title: [f"## {title}"] for title in _SECTIONS}
    for path in (*paths, *_RETURNED_TYPES):
        sections[titles[path.partition(".")[0]]].append(f"::: probekit.{path}")
    return "\n\n".join([markdown, *(line for lines in sections.values() for line in lines)])
