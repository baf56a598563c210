"""NeMo 2 and Megatron-Bridge checkpoints, as a source and as an export. Nothing here imports NeMo."""
