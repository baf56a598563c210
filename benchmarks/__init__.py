"""Measurements of speed, memory and accuracy. `scripts/benchmark` runs them."""
