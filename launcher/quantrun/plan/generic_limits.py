"""The limits of models on the generic path, which have no family record and need not be decoders.

Smoothing and a quantized KV cache need a record. Calibration and some measures of accuracy depend on the model's kind.
"""

from collections.abc import Sequence
from dataclasses import replace

from quantrun.config.job import Job
from quantrun.errors import Refusal
from quantrun.models.architecture import Architecture
from quantrun.models.generic import has_classes
from quantrun.models.source import ModelConfig
from quantrun.quant.algorithms import Candidate, Recipe
from quantrun.quant.schemes import SCHEMES


def check_generic_limits(job: Job, candidates: Sequence[Candidate], model: ModelConfig) -> None:
    """Refuse a job that asks for what needs a family record, or another kind of model."""
    family = model.architecture.family
    subject = f"the model type '{family.name}' has no family record"
    for candidate in candidates if family.is_generic else ():
        if family.kind == "encoder_decoder" and candidate.needs_data:
            raise Refusal(
                f"{candidate.name} needs calibration, and '{family.name}' is an encoder-decoder model, which cannot be "
                "calibrated. Use an algorithm that needs no data, such as int8_dynamic, int8_weight or fp8_dynamic."
            )
        if any(recipe.smoothing for recipe in candidate.distinct_recipes):
            raise Refusal(
                f"{subject}, so it is not known where the smoothing of {candidate.name} would fold. "
                "Use an algorithm without it, such as int4_gptq, fp8, int8 or int8_dynamic."
            )
        if candidate.kv_cache:
            raise Refusal(f"{subject}, so its KV cache cannot be measured. Leave the cache unquantized.")
    if job.output.generate_sample and family.kind != "decoder":
        raise Refusal("output.generate_sample takes a model that is a decoder alone. Leave it out.")
    check_can_evaluate(job, model, in_windows=job.tune.is_on)


def check_can_evaluate(job: Job, model: ModelConfig, in_windows: bool) -> None:
    """Refuse a measure that the model cannot give. Tuning and `quantrun eval` must run it `in_windows` of layers."""
    family = model.architecture.family
    if family.kind == "encoder_decoder" and in_windows:
        raise Refusal(f"'{family.name}' is an encoder-decoder model, which takes neither tuning nor quantrun eval.")
    if family.kind != "decoder" and job.evaluation.max_perplexity_increase:
        raise Refusal("an encoder has no perplexity. Use --max-kl, or an eval_fn from Python.")
    if job.evaluation.max_kl and not has_classes(model.config, family):
        raise Refusal("this model's output is no choice among classes, so it has no KL. Use an eval_fn from Python.")


def generic_warnings(architecture: Architecture) -> list[str]:
    untested = (
        f"the model type '{architecture.family.name}' is untested: it has no family record, and takes the generic "
        "path. Check the result before you serve it."
    )
    return [untested] if architecture.family.is_generic and architecture.family.kind != "encoder" else []


def fitted_to_encoders(
    candidates: tuple[Candidate, ...], job: Job, architecture: Architecture
) -> tuple[tuple[Candidate, ...], list[str]]:
    """Make an encoder's static int8 recipes cap outlier channels. Returns the candidates and any warnings.

    An encoder's norms also feed its residuals, so no smoothing folds into them. Where the job's formats or `propagate`
    rule out the capping, the candidates stay as they are, with a warning.
    """
    static = [candidate.name for candidate in candidates if SCHEMES["int8"] in candidate.schemes]
    if architecture.family.kind != "encoder" or not static:
        return candidates, []
    if job.output.formats != ("torchao",) or job.quantization.propagate:
        return candidates, [
            f"the outlier channels of an encoder cost {static[0]} much accuracy. With --format torchao alone, and "
            "without propagate, they are scaled down first. int8_dynamic suffers less from them."
        ]

    def fitted(recipe: Recipe) -> Recipe:
        return replace(recipe, caps_outliers=recipe.scheme == SCHEMES["int8"])

    return tuple(
        replace(candidate, recipes={group: fitted(recipe) for group, recipe in candidate.recipes.items()})
        for candidate in candidates
    ), []
