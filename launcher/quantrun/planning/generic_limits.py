"""What takes a family record: knowing what feeds each linear, and where keys and values are cached."""

from collections.abc import Sequence

from quantrun.algorithms import Candidate
from quantrun.errors import Refusal
from quantrun.sources.architecture import Architecture


def check_generic_limits(candidates: Sequence[Candidate], architecture: Architecture) -> None:
    subject = f"the model type '{architecture.family.name}' has no family record"
    for candidate in candidates if architecture.family.is_generic else ():
        if any(recipe.smoothing for recipe in candidate.distinct_recipes):
            raise Refusal(
                f"{subject}, so it is not known where the smoothing of {candidate.name} would fold. "
                "Use an algorithm without it, such as int4_gptq, fp8 or int8_dynamic."
            )
        if candidate.kv_cache:
            raise Refusal(f"{subject}, so its KV cache cannot be measured. Leave the cache unquantized.")


def generic_warnings(architecture: Architecture) -> list[str]:
    untested = (
        f"the model type '{architecture.family.name}' is untested: it has no family record, and takes the generic "
        "path. Check the result before you serve it."
    )
    return [untested] if architecture.family.is_generic else []
