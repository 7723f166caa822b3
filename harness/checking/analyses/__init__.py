"""Probes of TL's analysis tools. Their source is copied into reproducers."""
