"""The `modelopt` format: NVIDIA's unified Hugging Face checkpoint."""
