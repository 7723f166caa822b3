"""The catalog; building HF's model and the bridge; inputs; HF's trace."""
