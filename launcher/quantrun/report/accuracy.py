"""How far a quantized model is from its source, and whether that is within a job's limits."""

from dataclasses import dataclass

from quantrun.config.job import EvaluationSection

# The limit on KL, or on the output's relative error, for a job without --max-kl. Beyond it a model is of little use.
DEFAULT_LIMIT = 0.5


@dataclass(frozen=True)
class Accuracy:
    """A quantized model's metrics against its source.

    A figure is None if it is not finite, or if the model's output has no such measure.
    """

    # KL(source ‖ quantized), in nats per position, and its standard error over the samples.
    kl: float | None
    kl_error: float | None
    # The fraction of positions at which both prefer the same token or class.
    top1_agreement: float | None
    perplexity: float | None
    source_perplexity: float | None
    positions: int
    is_finite: bool = True
    # ‖quantized - source‖ / ‖source‖, for a model whose output is not a distribution over tokens or classes.
    output_error: float | None = None

    @property
    def distance(self) -> float:
        """KL, or else the output's relative error. Infinite if there is neither."""
        return next((figure for figure in (self.kl, self.output_error) if figure is not None), float("inf"))

    def describe(self) -> str:
        if not self.is_finite:
            return "the output holds NaN or infinite values"
        if self.kl is None:
            return f"relative error of the output {self.output_error:.3g}"
        parts = [f"KL {self.kl:.4g}" + (f" ± {self.kl_error:.2g}" if self.kl_error else "")]
        if self.perplexity and self.source_perplexity:
            change = self.perplexity / self.source_perplexity - 1
            parts.append(f"perplexity {self.source_perplexity:.5g} -> {self.perplexity:.5g} ({change:+.2%})")
        return ", ".join([*parts, f"top-1 agreement {self.top1_agreement:.1%}"])

    def fractions_of(self, limits: EvaluationSection, errors: float = 0) -> dict[str, float]:
        """The fraction of each limit that is used, keyed by the limit's flag and value. Above 1, it is missed.

        As a margin, KL is first raised by `errors` standard errors, but by a fifth at most.
        """
        fractions, unknown = {}, float("inf")
        if limits.max_kl is not None:
            fractions[f"--max-kl {limits.max_kl:g}"] = (
                unknown
                if self.kl is None
                else (self.kl + min(errors * (self.kl_error or 0), self.kl / 5)) / limits.max_kl
            )
        if allowed := limits.max_perplexity_increase:
            fraction = unknown
            if self.perplexity and self.source_perplexity:
                unit = self.source_perplexity / 100 if allowed.endswith("%") else 1
                fraction = (self.perplexity - self.source_perplexity) / (float(allowed.removesuffix("%")) * unit)
            fractions[f"--max-perplexity-increase {allowed}"] = fraction
        return fractions

    def missed_limits(self, limits: EvaluationSection) -> list[str]:
        return [limit for limit, fraction in self.fractions_of(limits).items() if fraction > 1]

    def default_misses(self, max_kl: float | None) -> list[str]:
        """The limit that holds without --max-kl, if it is missed."""
        if max_kl is not None or self.distance <= DEFAULT_LIMIT:
            return []
        return [f"the default limit of {DEFAULT_LIMIT:g} on {'KL' if self.output_error is None else 'the error'}"]
