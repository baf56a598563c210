"""Ending a process that failed, so that the user reads the cause once."""

import os
import sys
import time
from contextlib import suppress
from typing import NoReturn

from quantrun.environment import started_ranks
from quantrun.errors import QuantrunError, Refusal
from quantrun.launching.status import StatusFolder

# torchrun stops all ranks as soon as one exits, so those with nothing to say give the speaker this long.
_SECONDS_FOR_THE_SPEAKER = 3


def end_with(error: QuantrunError) -> NoReturn:
    place = None
    with suppress(Refusal):
        place = started_ranks()
    status = StatusFolder.of_launcher()
    if place and status:
        status.note_failure(place.rank, error)
    elif place and place.local_rank != 0 and isinstance(error, Refusal):
        time.sleep(_SECONDS_FOR_THE_SPEAKER)
        # Still alive, so the first rank of this node did not refuse, or not yet.
        _say(error)
    else:
        _say(error)
    if place:
        # A normal exit would tear down process groups, which can wait on peers that are gone.
        os._exit(error.exit_code)
    sys.exit(error.exit_code)


def _say(error: QuantrunError) -> None:
    print(f"error: {error}", file=sys.stderr, flush=True)
