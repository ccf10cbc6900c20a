"""The Python examples in the guides, each page's run in order."""

import re
from pathlib import Path

import pytest

from warmfront.testing import FakeProvider

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "calls"),
    [("reference/proxy", 2), ("guides/write-prompts", 0), ("reference/testing", 0)],
)
def test_the_examples_run(page, calls, tmp_path, monkeypatch):
    text, names, default = (DOCS / f"{page}.md").read_text(), {}, FakeProvider()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    with default.serve() as url:
        for sdk, base_url in (("ANTHROPIC", url), ("OPENAI", f"{url}/v1")):
            monkeypatch.setenv(f"{sdk}_BASE_URL", base_url)
            monkeypatch.setenv(f"{sdk}_API_KEY", "dummy")
        exec("\n".join(examples), names)
        for name in [name for name in names if name.startswith("test_")]:
            names[name]()

    assert len(examples) >= 2
    assert [call.status for call in default.calls] == [200] * calls
