"""What kind of model HF built, measured on that model alone, and where the bridge has wrapped its parts."""
