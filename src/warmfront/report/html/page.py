"""Builds a whole page as one string: its scripts and styles inlined, and nothing else allowed."""

import posixpath
import re
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import quote

from warmfront.prompt.jsontext import Json, encode

_SHARED_STYLES = ("theme", "layout", "parts", "chart", "blocks", "overview", "conversations")
_IMPORT = re.compile(r'^import \{[^}]*\} from "([\w./]+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)
_ICON = quote(
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 28 28" fill="#d9480f" stroke="#d9480f"'
    ' stroke-width="2"><path d="M0 19h28M3 19a5 5 0 0 1 10 0zM15 19a5 5 0 0 1 10 0z"/></svg>'
)


class Page(NamedTuple):
    html: str
    policy: str
    """Its content security policy, which the page also holds itself."""


def build_page(
    entry: str, styles: tuple[str, ...] = (), *, data: Json = None, connect_to: str = "'none'"
) -> Page:
    """The page that the script `entry` draws from `data`. Paths start at the package's root."""
    script = "\n".join(_modules(entry, {}).values())
    shared = (f"report/html/styles/{sheet}.css" for sheet in _SHARED_STYLES)
    style = "\n".join(map(_read, (*shared, *styles)))
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        f"img-src data:; connect-src {connect_to}; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    # In JSON a "<" can only stand within a string, and without one nothing can end the element.
    embedded = encode(data).decode().replace("<", "\\u003c")
    html = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>warmfront {posixpath.basename(entry).removesuffix(".js")}</title>
<link rel="icon" href="data:image/svg+xml,{_ICON}">
<style>{style}</style>
<noscript>This page draws itself with JavaScript.</noscript>
<div id="page"></div>
<script id="data" type="application/json">{embedded}</script>
<script type="module">{script}</script>
</html>
"""
    return Page(html, policy)


def _modules(path: str, found: dict[str, str]) -> dict[str, str]:
    """A script and all that it imports, imports first, with `import` and `export` taken out.

    They end up in one scope, so two of them cannot declare the same top-level name.
    """
    if path not in found:
        source = _read(path)
        for imported in _IMPORT.findall(source):
            _modules(posixpath.normpath(f"{path}/../{imported}"), found)
        found[path] = _EXPORT.sub("", _IMPORT.sub("", source))
    return found


def _read(path: str) -> str:
    return files("warmfront").joinpath(path).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
