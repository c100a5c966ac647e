"""Real models, compared with onnxruntime."""
