"""The source model as data: its architecture, files and weights."""
