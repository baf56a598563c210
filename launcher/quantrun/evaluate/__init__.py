"""Measuring a quantized model against its source, and tuning a mix of schemes to a target."""
