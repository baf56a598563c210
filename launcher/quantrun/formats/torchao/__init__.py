"""The `torchao` format: int8 weights as torchao's tensors."""
