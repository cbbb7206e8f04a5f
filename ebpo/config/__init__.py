"""Typed settings, read from YAML files and `key=value` overrides."""
