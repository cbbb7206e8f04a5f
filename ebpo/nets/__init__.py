"""Networks. Every tensor is laid out as [..., batch, features]."""
