"""Conversion of table rows to transitions."""
