"""Conversion of named arrays, in any library's layout, to transitions."""
