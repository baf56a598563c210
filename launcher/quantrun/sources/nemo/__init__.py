"""NeMo 2 and Megatron-Bridge checkpoints, read as data. Nothing here imports NeMo, Megatron or what a file names."""
