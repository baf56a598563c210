"""scripts/gpu-check. docs/gpus.md says what it runs."""
