"""The rule engine put together as the server, the gateway and the analyser use it."""

from itertools import accumulate

from tests.cache.reference import tokens
from warmfront.apis.anthropic.request import parse_messages
from warmfront.cache.effective import as_cached
from warmfront.cache.lookup import Query
from warmfront.cache.prompt_cache import PromptCache
from warmfront.cache.rules import Rules
from warmfront.prompt.keys import key_root, prefix_keys


class Cache:
    def __init__(self, **rules):
        self.rules, self.entries = Rules(**rules), PromptCache()

    def plan(self, body, start_s, workspace=""):
        prompt = as_cached(parse_messages(body), self.rules)
        keys = prefix_keys(prompt, key_root("", workspace, prompt.model))
        sizes = list(accumulate(tokens(block.content) for block in prompt.blocks))
        query = Query(prompt, keys, sizes.__getitem__, sizes[-1], self.rules)
        return self.entries.look_up(query, start_s)

    def send(self, body, start_s=0.0, visible_s=None, workspace=""):
        planned = self.plan(body, start_s, workspace)
        self.entries.commit(planned, start_s, start_s if visible_s is None else visible_s)
        return planned.usage

    def read(self, *request, **options):
        return self.send(*request, **options).read_tokens
