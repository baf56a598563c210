"""Ranks and their process groups: the layout, every collective, and all that touches Megatron-Core."""
