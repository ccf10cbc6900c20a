"""The baseline of replicas.py: a Ray Serve router that knows nothing of prefixes."""

import random

from ray.serve.request_router import RequestRouter

_CHANCE = random.Random(0)


class RandomRouter(RequestRouter):
    async def choose_replicas(self, candidate_replicas, pending_request):
        return [[_CHANCE.choice(candidate_replicas)]]
