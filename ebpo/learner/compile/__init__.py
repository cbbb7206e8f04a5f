"""Tracing, Inductor and CUDA graphs. Every private torch API is used here only."""
