"""Post-training quantization across tensor-, pipeline- and data-parallel ranks."""

__version__ = "0.1.0"
