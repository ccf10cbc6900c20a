"""Write the stored files with an earlier commit's code. Today's code must never rewrite them.

From a checkout of that commit, with this repository at REPO:

    PYTHONPATH=src:.:REPO python REPO/tests/stored/write.py REPO/tests/stored/COMMIT
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from tests.stored.serving import BY_ALIAS, REQUESTS, WRITTEN_S, ask, serving
from warmfront.cache.lookup import Prefix, Write
from warmfront.gateway.budget import Charge, FileBudget
from warmfront.policy.memory import News


def write_disk_tier(target):
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "state").mkdir()
        (folder / "state/secret").write_text("only for the tests of stored files\n")
        with serving(folder, WRITTEN_S) as running:
            for request in REQUESTS.values():
                ask(running, request)
            hits = {name: ask(running, request) for name, request in REQUESTS.items()}
        shutil.copytree(folder / "state/kv/0", target / "state/kv/0")
        shutil.copy(folder / "state/secret", target / "state")
        with serving(folder, WRITTEN_S) as running:
            hits["by alias"] = ask(running, BY_ALIAS)
    (target / "hits.json").write_text(json.dumps(hits, indent=2) + "\n")


def write_keep_warm_file(target):
    budget = FileBudget(target / "state", usd_per_day=1.0)
    budget.reserve(Charge("settled", WRITTEN_S, 500_000))
    budget.amend(Charge("settled", WRITTEN_S, 250_000))
    budget.reserve(Charge("reserved", WRITTEN_S + 600.5, 400_000))


def write_news(target):
    first, second = b"\1" * 32, b"\2" * 32
    news = News(
        workspace="acme",
        start_s=WRITTEN_S,
        answered_s=WRITTEN_S + 1.5,
        keys=(first, second),
        tokens=(1200, 1500),
        conversation=b"\3" * 16,
        hit=Prefix(0, first, 1200),
        writes=(Write(Prefix(1, second, 1500), 3600),),
        ttl_s=300,
    )
    (target / "news.msgpack").write_bytes(msgspec.msgpack.encode(news))


if __name__ == "__main__":
    for write in (write_disk_tier, write_keep_warm_file, write_news):
        write(Path(sys.argv[1]))
