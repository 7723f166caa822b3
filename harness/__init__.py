"""lenscheck. The public API is in `harness.api`."""
