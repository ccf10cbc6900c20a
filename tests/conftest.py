import logging
import os
import secrets

import pytest

from warmfront.models.user_cache import cache_folder
from warmfront.monitor import Monitor


def pytest_terminal_summary(terminalreporter):
    reasons = [str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])]
    if count := sum("chromium is not on PATH" in reason for reason in reasons):
        terminalreporter.write_line(
            f"{count} browser tests were skipped: no chromium, chromium-browser or google-chrome "
            "is on PATH.\nInstall one, as with `sudo apt install chromium`, and run them again.",
            yellow=True,
        )


@pytest.fixture(scope="session", autouse=True)
def _no_real_accounts(tmp_path_factory):
    """No test may pick up the developer's keys, base URLs or state folder."""
    with pytest.MonkeyPatch.context() as patch:
        prefixes = ("ANTHROPIC_", "OPENAI_", "LANGSMITH_", "LANGCHAIN_", "WARMFRONT_")
        for name in list(os.environ):
            if name.startswith(prefixes) and name != "WARMFRONT_CACHE_DIR":
                patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        # Many tests have a cache folder of their own, and should not each compile the kernels.
        patch.setenv("NUMBA_CACHE_DIR", str(cache_folder() / "kernels"))
        yield


@pytest.fixture(autouse=True)
def _usual_log_level():
    """A command that runs in this process lowers it, which later tests would see."""
    yield
    logging.getLogger("warmfront").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """The real model, with a minimum of 64 tokens so that prompts can be short."""
    from support.server_harness import server

    with server(tmp_path_factory.mktemp("served"), min_tokens=64) as running:
        yield running


@pytest.fixture
def key():
    """An API key, and so a workspace, that no other test has used."""
    return f"dummy-{secrets.token_hex(6)}"


@pytest.fixture
def open_monitor(tmp_path):
    opened = []

    def open_one(folder="state", **options):
        opened.append(Monitor(tmp_path / folder, "proxy", **options))
        return opened[-1]

    yield open_one
    for each in opened:
        each.close()


@pytest.fixture
def monitor(open_monitor):
    return open_monitor()
