"""Spaces of configs, and the strategies that search them."""
