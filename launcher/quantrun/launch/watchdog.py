"""A thread beside each rank. It takes the signals, shows that the rank lives, and ends it when the job is over."""

import os
import signal
import socket
import threading
import time
from typing import NoReturn

import psutil

from quantrun.errors import QuantrunError, RunFailure, Stopped
from quantrun.launch.exiting import end_with
from quantrun.process.activity import Activity, is_waiting_for_ranks
from quantrun.process.environment import StartedRanks
from quantrun.store.run_folder import SECONDS_BETWEEN_BEATS, Ending, RankState, RunFolder

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_TICK_SECONDS, _POLLS_IN_A_TICK = 0.5, 5
# A rank whose thread has not beaten for this long is frozen, or its node is gone.
_SILENT_SECONDS = 300
# Whoever stops a job kills it 30 seconds later, and nothing could be said then.
_SILENT_SECONDS_IN_A_STOP = 18
# On another node, nothing may ever tell a rank that rank 0 has spoken.
_SECONDS_FOR_RANK_ZERO = 30


def _signal_within_a_tick() -> signal.struct_siginfo | None:
    """Polls. Given a timeout, sigtimedwait returns a signal that nobody sent if it is interrupted past its deadline."""
    for _ in range(_POLLS_IN_A_TICK):
        if received := signal.sigtimedwait(STOP_SIGNALS, 0):
            return received
        time.sleep(_TICK_SECONDS / _POLLS_IN_A_TICK)
    return None


class Watchdog:
    """Times are sums of ticks, so they stand still while Slurm suspends the job or its file system hangs."""

    def __init__(self, activity: Activity, place: StartedRanks, timeout_minutes: float) -> None:
        self.on_gpu = False
        self._activity, self._place, self._timeout = activity, place, 60 * timeout_minutes
        self._parent, self._born = os.getppid(), psutil.Process().create_time()
        self._launcher = RunFolder.of_launcher()
        self._clock = self._stepped_at = self._neighbour_beat_at = 0.0
        self._steps, self._neighbour_beat = 0, 0.0
        self._lost_its_peers = self._done = False

    def start(self) -> None:
        """Before any other thread exists, as each inherits the blocked signals."""
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        self._activity.on_begin = self._beat
        threading.Thread(target=self._run, daemon=True).start()

    def finish(self) -> None:
        self._activity.exit_lock.acquire()
        self._done = True
        self._beat()

    def end(self, error: QuantrunError) -> NoReturn:
        with self._activity.exit_lock:
            if self._activity.folder and self._activity.folder.ending() == Ending(0, ""):
                os._exit(0)
            if error.said_elsewhere:
                self._wait_for_rank_zero()
            end_with(error, self._activity.folder)

    def _wait_for_rank_zero(self) -> None:
        """It may be slow to close its groups and files, and the first exit would have it ended before it speaks."""
        folder = self._activity.folder
        for _ in range(round(_SECONDS_FOR_RANK_ZERO / _TICK_SECONDS)):
            if (folder and folder.ending()) or self._activity.stop.wait(_TICK_SECONDS):
                return

    def end_with_the_cause(self, follow_up: QuantrunError) -> NoReturn:
        """For a rank that lost a connection or waited too long. Usually another process says why in the meantime."""
        self._lost_its_peers = True
        folder = self._activity.folder
        before = folder.ranks() if folder else []
        for _ in range(round(4 * SECONDS_BETWEEN_BEATS / _TICK_SECONDS)):
            time.sleep(_TICK_SECONDS)
            self._follow_the_others()
            if not self._launcher and (dead := self._dead_rank()):
                self.end(dead)
        peers = [state for state in (folder.ranks() if folder else []) if not state.done]
        if silent := [state for state in peers if state in before]:
            self.end(RunFailure(f"{silent[0]} stopped responding while {silent[0].doing}."))
        busy = [state for state in peers if not state.waits_for_others]
        if busy and self._idle_seconds >= self._timeout:
            slowest = max(busy, key=lambda state: state.idle_seconds)
            self.end(RunFailure(f"{slowest} is stuck while {slowest.doing}. {self._waited()}"))
        self.end(Stopped() if self._activity.stop.is_set() else follow_up)

    @property
    def _idle_seconds(self) -> float:
        return self._clock - self._stepped_at

    def _waited(self) -> str:
        return f"The others waited {self._timeout / 60:g} minutes; if it is only slow, raise parallel.timeout_minutes."

    def _run(self) -> None:
        activity, beaten_at = self._activity, 0.0
        while True:
            received = _signal_within_a_tick()
            self._clock += _TICK_SECONDS
            if received and received.si_pid == self._parent and self._launcher:
                # quantrun's launcher asks for a stop by file. A signal from it means that another rank has failed.
                os._exit(128 + received.si_signo)
            if received:
                activity.stop.set()
            if activity.steps != self._steps:
                self._steps, self._stepped_at = activity.steps, self._clock
            if self._clock - beaten_at >= SECONDS_BETWEEN_BEATS:
                beaten_at = self._clock
                self._beat()
                self._check_neighbour()
            self._follow_the_others()
            if not self._lost_its_peers:
                self._check_self()

    def _follow_the_others(self) -> None:
        activity = self._activity
        if activity.folder is None:
            return
        if (ending := activity.folder.ending()) and ending.exit_code:
            with activity.exit_lock:
                os._exit(ending.exit_code)
        if activity.folder.stop_requested or (self._launcher and self._launcher.stop_requested):
            activity.stop.set()
        if activity.stop.is_set() and not activity.folder.stop_requested:
            activity.folder.request_stop()

    def _check_self(self) -> None:
        activity = self._activity
        own = f"rank {self._place.rank} on {socket.gethostname()}"
        if activity.stop.is_set():
            if not activity.calibrating:
                # torchrun sends the same signal to pass on a stop and to end a dead rank's peers.
                self.end(self._dead_rank() or Stopped())
        elif os.getppid() != self._parent:
            # torchrun's ranks would outlive a launcher that is killed outright, and keep their GPUs.
            self.end(RunFailure(f"the launcher of {own} was killed while the rank was {activity.current}."))
        # A GPU's collectives are queued, so its rank can be waiting at any line.
        overdue = activity.calibrating and self._place.size > 1 and self._idle_seconds >= self._timeout
        if overdue and (self.on_gpu or self._is_waiting()):
            self._lost_its_peers = True
            cause = RunFailure(f"{own} heard nothing from another rank while {activity.current}. {self._waited()}")
            threading.Thread(target=self.end_with_the_cause, args=(cause,), daemon=True).start()

    def _check_neighbour(self) -> None:
        folder = self._activity.folder
        state = folder.rank((self._place.rank + 1) % self._place.size) if folder else None
        if not state or not self._activity.has_peers or state.beat != self._neighbour_beat:
            self._neighbour_beat, self._neighbour_beat_at = state.beat if state else 0, self._clock
            return
        silence = self._clock - self._neighbour_beat_at
        if self._activity.stop.is_set() and silence >= _SILENT_SECONDS_IN_A_STOP and self._beat():
            if state.is_here and state.seems_alive():
                # torchrun would wait another 30 seconds for it.
                os.kill(state.pid, signal.SIGKILL)
            self.end(Stopped(state.why_nothing_was_saved))
        if silence >= _SILENT_SECONDS and self._beat():
            self.end(RunFailure(f"{state} stopped responding while {state.doing}."))

    def _dead_rank(self) -> RunFailure | None:
        states = self._activity.folder.ranks() if self._activity.folder else []
        dead = [state for state in states if state.is_here and not state.done and not state.seems_alive()]
        return RunFailure(f"{dead[0]} died while {dead[0].doing}.") if dead else None

    def _is_waiting(self) -> bool:
        return self._lost_its_peers or is_waiting_for_ranks()

    def _beat(self) -> bool:
        """False if it cannot be written. A neighbour's silence then says nothing."""
        state = RankState(
            rank=self._place.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            born=self._born,
            beat=time.time(),
            doing=self._activity.current,
            waits_for_others=self._is_waiting(),
            idle_seconds=self._idle_seconds,
            done=self._done,
            memory_advice=self._activity.memory_advice,
        )
        return self._activity.folder is not None and self._activity.folder.note_rank(state)
