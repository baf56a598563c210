"""Calibration and evaluation data, from a file or dataset to batches of token ids."""
