"""`warmfront serve --replicas`: one front process, and model replicas on Ray Serve.

The front does all that a lone server does up to the scheduler: keys, dialects, tokens, diagnosis
and the ledger. Only jobs cross to the replicas, so no API key ever enters Ray.
"""
