"""Offline policy selection: `ebpo select`."""
