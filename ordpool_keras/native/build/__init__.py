"""Compiles, links and caches the sources in custom_ops/. Independent of the frameworks."""
