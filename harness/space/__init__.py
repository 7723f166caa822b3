"""From a config class to the cases that can be drawn for it."""
