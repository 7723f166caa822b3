"""The search, the sandbox, workers and shards."""
