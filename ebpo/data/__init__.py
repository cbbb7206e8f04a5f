"""Dataset loading and scaling. No module here imports torch, so invalid data fails fast."""
