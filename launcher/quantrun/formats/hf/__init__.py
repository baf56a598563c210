"""The `hf` format: compressed-tensors' layout, for transformers, vLLM and SGLang."""
