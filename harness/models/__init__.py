"""The catalog; building HF's model and the bridge; inputs; HF's trace."""

from harness.models.pristine import watch_imports

watch_imports()  # Before TransformerLens or any adapter is imported.
