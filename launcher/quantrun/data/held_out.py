"""A job's samples: those to calibrate on, and those that are kept apart to evaluate on."""

import math
from dataclasses import replace
from typing import Any

from quantrun.data.choosing import choose_samples, phrases_of
from quantrun.data.encoding import Encoder
from quantrun.data.samples import Samples
from quantrun.errors import Refusal
from quantrun.job import Job

# An evaluated sample costs about four calibrated ones: two models, each with its head.
_CALIBRATED_PER_EVALUATED = 32
# An encoder's head costs next to nothing, and a sample may give it a single choice to make.
_MORE_FOR_ENCODERS = 3
_FEWEST, _FEWEST_TO_DECIDE = 2, 16
# Of a source that has no more to give.
_FEWEST_TO_DIVIDE, _LARGEST_SHARE = 8, 1 / 8
# Of a sample's phrases. Templates and system prompts make up less.
_MOSTLY = 0.8


def must_evaluate(job: Job) -> bool:
    return bool(job.evaluation.enabled) or job.evaluation.has_gate or job.tune.is_on


def evaluation_size(job: Job, is_calibrated: bool) -> int:
    """In samples. 0 for a job that does not evaluate."""
    section = job.evaluation
    if section.enabled is False or not (is_calibrated or must_evaluate(job) or section.source or section.samples):
        return 0
    fewest = _FEWEST_TO_DECIDE if must_evaluate(job) or section.source else _FEWEST
    return section.samples or max(fewest, math.ceil(job.data.samples / _CALIBRATED_PER_EVALUATED))


def share_to_hold_out(wanted: int, samples: int) -> int:
    return min(wanted, int(samples * _LARGEST_SHARE)) if samples >= _FEWEST_TO_DIVIDE else 0


def job_samples(job: Job, seq_len: int, preprocessor: Any, is_calibrated: bool) -> Samples:
    wanted, own_data = evaluation_size(job, is_calibrated), job.evaluation_data
    if not job.evaluation.samples and Encoder(preprocessor, seq_len).end:
        wanted *= _MORE_FOR_ENCODERS
    samples = (
        choose_samples(job.data, seq_len, preprocessor, 0 if own_data else wanted) if is_calibrated else Samples([])
    )
    if not wanted:
        return samples
    warnings = list(samples.warnings)
    if own_data or not is_calibrated:
        held_out = choose_samples((own_data or job.data).model_copy(update={"samples": wanted}), seq_len, preprocessor)
        warnings += [f"for the evaluation, {warning}" for warning in held_out.warnings]
    else:
        held_out = samples.held_out or Samples([])
        count = len(samples.sequences)
        # A job that got all the samples it asked for keeps them.
        if count < job.data.samples and (share := share_to_hold_out(wanted, count)) and not held_out.sequences:
            taken = {count * (2 * place + 1) // (2 * share) for place in range(share)}
            samples, held_out = samples.only(n for n in range(count) if n not in taken), samples.only(sorted(taken))
            warnings.append(f"{share} of the {count} samples are kept out of calibration, to evaluate on.")
    unseen = _unseen(held_out, samples, may_overlap=own_data is not None)
    if repeated := len(held_out.sequences) - len(unseen):
        warnings.append(f"{repeated} samples for the evaluation are also calibrated on, and were left out of it.")
    if 0 < len(unseen) < wanted and must_evaluate(job):
        warnings.append(f"only {len(unseen)} of {wanted} samples are left to evaluate on, which makes that less sure.")
    if unseen:
        return replace(samples, warnings=warnings, held_out=replace(held_out.only(unseen), sources=[], warnings=[]))
    advice = "Pass --eval-data with other text, or lower --samples."
    if must_evaluate(job) or own_data:
        raise Refusal(f"calibration leaves no samples to evaluate on. {advice}")
    warnings.append(f"the result will not be evaluated, since calibration leaves no samples for that. {advice}")
    return replace(samples, warnings=warnings, held_out=None)


def _unseen(held_out: Samples, calibrated: Samples, may_overlap: bool) -> list[int]:
    """Another source may hold the same text, cut at other places."""
    seen = set(calibrated.identities())
    # Joined without their BOS, so that a phrase which was cut in two counts as well.
    has_start = len({tokens[0] for tokens in calibrated.sequences}) == 1
    joined = [token for tokens in calibrated.sequences for token in tokens[has_start:]]
    phrases = set(phrases_of(joined)) if may_overlap else set()

    def overlaps(number: int) -> bool:
        own = phrases_of(held_out.sequences[number])
        return number not in held_out.pictures and sum(phrase in phrases for phrase in own) > _MOSTLY * len(own)

    return [
        number for number, identity in enumerate(held_out.identities()) if identity not in seen and not overlaps(number)
    ]
