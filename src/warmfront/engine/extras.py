"""The command that adds an optional extra to this very installation."""

import json
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

_EXTRAS = {"torch": "transformers", "llama-cpp": "llama_cpp", "ray": "ray"}
_EXTRAS |= {"aws": "botocore", "valkey": "valkey"}


def install_command(extra: str) -> str:
    """`uv tool` and `uv venv` make environments without pip."""
    python = shlex.quote(sys.executable)
    if Path(sys.prefix, "uv-receipt.toml").exists():
        # The tool is installed afresh, so the extras that it has must be named again.
        present = [name for name, module in _EXTRAS.items() if find_spec(module)]
        return f"uv tool install --force {_requirement(*sorted({extra, *present}))}"
    if find_spec("pip"):
        return f"{python} -m pip install {_requirement(extra)}"
    if Path(sys.prefix, "pipx_metadata.json").exists():
        return f"pipx runpip warmfront install {_requirement(extra)}"
    return f"uv pip install --python {python} {_requirement(extra)}"


def _requirement(*extras: str) -> str:
    """Names the folder or repository that warmfront came from, if it came from one."""
    listed = f"[{','.join(extras)}]"
    try:
        origin = json.loads(metadata.distribution("warmfront").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    if not (url := origin.get("url")):
        return shlex.quote(f"warmfront{listed}")
    if vcs := origin.get("vcs_info"):
        return shlex.quote(f"warmfront{listed} @ {vcs['vcs']}+{url}@{vcs['commit_id']}")
    if not url.startswith("file:"):
        return shlex.quote(f"warmfront{listed} @ {url}")
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return editable + shlex.quote(url2pathname(urlsplit(url).path) + listed)
