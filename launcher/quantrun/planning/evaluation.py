"""What can be refused of `quantrun eval` before any rank starts."""

from quantrun.errors import Refusal, describe_os_error
from quantrun.job import Job
from quantrun.planning.data import check_batches_keep_rope, check_data, resolve_seq_len
from quantrun.planning.generic_limits import check_can_evaluate
from quantrun.planning.layout import check_split
from quantrun.sources.source import Source, find_model, open_source


def plan_evaluation(job: Job) -> tuple[Source, int]:
    """With the longest sample's length."""
    try:
        model = find_model(job.model)
        check_can_evaluate(job, model, in_windows=True)
        check_split(job.parallel, None, model.architecture)
        seq_len = resolve_seq_len(job.data.seq_len, model)
        check_batches_keep_rope(model.config, seq_len, job.data.batch_size)
        check_data(job.data, seq_len, model.takes_images, asks_the_hub=False)
        return open_source(job.model, model), seq_len
    except OSError as error:
        raise Refusal(describe_os_error(error)) from None
