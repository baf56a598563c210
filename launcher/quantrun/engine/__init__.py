"""The window engine: Megatron forward passes that leave merged statistics."""
