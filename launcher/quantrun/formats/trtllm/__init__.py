"""The `trtllm` format: the files from which TensorRT-LLM's engine backend builds an engine."""
