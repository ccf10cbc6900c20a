"""The tutorial's commands, run in its order."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_tutorial_goes_from_a_failing_job_to_a_passing_one(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    app = tmp_path / "helpdesk.py"
    app.write_text((ROOT / "examples/helpdesk.py").read_text())
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(command):
        environment = {"PATH": path, "HOME": str(tmp_path), "PYTHONUTF8": "1"}
        options = {"cwd": tmp_path, "env": environment, "encoding": "utf-8", "timeout": 120}
        return subprocess.run(shlex.split(command), capture_output=True, **options)

    [job] = re.findall(r"^  run: (.*)", page, re.MULTILINE)
    failed = run(job)
    assert failed.returncode == 1
    assert all(words in failed.stderr for words in ("fixed_text_last", "Move the fixed text"))

    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        lines = block.splitlines()
        if language == "sh":
            done = [run(command) for command in lines]
            assert [each.returncode for each in done] == [0] * len(lines), done[-1].stderr
        elif language == "text":
            printed = " ".join(done[-1].stdout.split())
            assert [line for line in lines if " ".join(line.split()) not in printed] == []
        elif language == "diff":
            old, new = ("\n".join(each[1:] for each in lines if each[0] == sign) for sign in "-+")
            assert old in app.read_text()
            app.write_text(app.read_text().replace(old, new))

    assert job in page.split("```yaml")[0]
