"""Post-training quantization across tensor-, pipeline- and data-parallel ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from quantrun.api.load import load
    from quantrun.api.quantize import Result, quantize
    from quantrun.config.job import Job
    from quantrun.errors import AccuracyMissed, QuantrunError, Refusal, RunFailure, Stopped
    from quantrun.report.accuracy import Accuracy

__all__ = [
    "Accuracy",
    "AccuracyMissed",
    "Job",
    "QuantrunError",
    "Refusal",
    "Result",
    "RunFailure",
    "Stopped",
    "load",
    "quantize",
]
# Imported on first use, so that importing the package does nothing.
_HOMES = {
    "Accuracy": "report.accuracy",
    "Job": "config.job",
    "Result": "api.quantize",
    "load": "api.load",
    "quantize": "api.quantize",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'quantrun' has no attribute '{name}'")
    return getattr(import_module(f"quantrun.{_HOMES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
