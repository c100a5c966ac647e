"""Decoders through a real server and the `openai` client, beside onnxruntime and PyTorch."""
