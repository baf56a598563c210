"""NeMo's `ptq` and its two configs. Importing this needs nothing beyond the standard library."""

from quantrun.nemo.configs import ExportConfig, QuantizationConfig
from quantrun.nemo.function import ptq

__all__ = ["ExportConfig", "QuantizationConfig", "ptq"]
