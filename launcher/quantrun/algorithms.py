"""The table of algorithms, from which validation and help derive."""

from dataclasses import dataclass, field
from typing import Literal

from quantrun.schemes import NumberFormat, Scheme


@dataclass(frozen=True)
class GptqSettings:
    damping: float = 0.1
    scale_search: bool = True
    activation_order: bool = True


@dataclass(frozen=True)
class Recipe:
    """All that a solver is told: a number format and the method that chooses the codes."""

    scheme: Scheme
    method: Literal["round", "gptq"]
    gptq: GptqSettings = field(default_factory=GptqSettings)

    @property
    def needs_gram(self) -> bool:
        return self.method == "gptq"


_FP8_TENSOR = NumberFormat("float", 8, "tensor")

ALGORITHMS = {
    "fp8": Recipe(Scheme(_FP8_TENSOR, _FP8_TENSOR), "round"),
    "int4_gptq": Recipe(Scheme(NumberFormat("int", 4, "group")), "gptq"),
}
