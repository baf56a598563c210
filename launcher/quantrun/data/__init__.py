"""Calibration data, from a file to batches of token ids."""
