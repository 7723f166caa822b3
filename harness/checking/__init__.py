"""`@claim`, `check`, refusals, reproducers, and helpers of several properties."""
