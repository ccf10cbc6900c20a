"""KV state in memory and on disk."""
