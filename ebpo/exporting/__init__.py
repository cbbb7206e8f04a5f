"""ONNX export. A package named `export` would shadow the function `ebpo.export`."""

import os

# Without this, importing onnxruntime stores a device ID and uploads usage events.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
