"""Checkpoint formats. Each has a package with its `spec` (which imports no torch), its writer and its reader."""
