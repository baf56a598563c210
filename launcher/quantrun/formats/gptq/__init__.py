"""The `gptq` format: AutoGPTQ's layout."""
