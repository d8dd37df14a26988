"""What training and the service share: files, features, bundles, scoring and online learning."""

import os

# ONNX Runtime reads this when it is imported, and otherwise sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
