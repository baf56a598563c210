"""A thread in each rank that receives stop signals, writes heartbeats, and ends the rank when the job cannot go on."""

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
# A rank that has written no heartbeat for this long is frozen, or its node is gone.
_SILENT_SECONDS = 300
# A job that is told to stop is killed 30 seconds later, so a silent rank must be reported before that.
_SILENT_SECONDS_IN_A_STOP = 18
# Bounds the wait for rank 0 to report an error, as a rank on another node may never learn that it has.
_SECONDS_FOR_RANK_ZERO = 30


class Watchdog:
    """Watches this rank, its launcher and the next rank, and ends the process if one of them fails or the job stops.

    Its clock counts ticks of its loop, so it stands still while Slurm suspends the job or the file system hangs.
    """

    def __init__(self, activity: Activity, place: StartedRanks, timeout_minutes: float) -> None:
        self.on_gpu = False
        self._activity, self._place, self._timeout = activity, place, 60 * timeout_minutes
        self._parent, self._born = os.getppid(), psutil.Process().create_time()
        self._launcher = RunFolder.of_launcher()
        self._clock = self._stepped_at = self._neighbour_beat_at = 0.0
        self._steps, self._neighbour_beat = 0, 0.0
        self._lost_its_peers = self._done = False

    def start(self) -> None:
        """Block the stop signals and start the thread. Call it before any other thread exists, so all inherit that."""
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        self._activity.on_begin = self._beat
        threading.Thread(target=self._run, daemon=True).start()

    def finish(self) -> None:
        """Mark this rank as done. The exit lock is never released, so the thread cannot end the process afterwards."""
        self._activity.exit_lock.acquire()
        self._done = True
        self._beat()

    def end(self, error: QuantrunError) -> NoReturn:
        """Exit the process with `error`, or with code 0 if the run has already recorded its success."""
        with self._activity.exit_lock:
            if self._activity.folder and self._activity.folder.ending() == Ending(0, ""):
                os._exit(0)
            if error.reported_elsewhere:
                self._wait_for_rank_zero()
            end_with(error, self._activity.folder)

    def _wait_for_rank_zero(self) -> None:
        """Give rank 0 time to report the error that all ranks share.

        It may be slow to close its groups and files, and the launcher would end it as soon as any rank exits.
        """
        folder = self._activity.folder
        for _ in range(round(_SECONDS_FOR_RANK_ZERO / _TICK_SECONDS)):
            if (folder and folder.ending()) or self._activity.stop.wait(_TICK_SECONDS):
                return

    def end_with_the_cause(self, follow_up: QuantrunError) -> NoReturn:
        """End a rank that lost a connection or waited too long, naming the peer that is to blame if there is one.

        It waits for a few heartbeats first, in which another process usually records the cause. `follow_up` is the
        error to report if no cause is found.
        """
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
        """Exit if another process has recorded a failure, and pass a stop request to or from the other ranks."""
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
        """End this rank if it should stop and has nothing to save, lost its launcher, or waited too long for peers."""
        activity = self._activity
        this_rank = f"rank {self._place.rank} on {socket.gethostname()}"
        if activity.stop.is_set():
            if not activity.calibrating:
                # torchrun sends the same signal to pass on a stop and to end a dead rank's peers.
                self.end(self._dead_rank() or Stopped())
        elif os.getppid() != self._parent:
            # torchrun's ranks would outlive a launcher that is killed outright, and keep their GPUs.
            self.end(RunFailure(f"the launcher of {this_rank} was killed while the rank was {activity.current}."))
        # Collectives on a GPU are asynchronous, so its rank can be blocked at any line, not only in a marked call.
        overdue = activity.calibrating and self._place.size > 1 and self._idle_seconds >= self._timeout
        if overdue and (self.on_gpu or self._is_waiting()):
            self._lost_its_peers = True
            cause = RunFailure(
                f"{this_rank} heard nothing from another rank while {activity.current}. {self._waited()}"
            )
            threading.Thread(target=self.end_with_the_cause, args=(cause,), daemon=True).start()

    def _check_neighbour(self) -> None:
        """End the job if the next rank's heartbeat has stopped. The ranks watch each other in a ring."""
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
        """Write this rank's heartbeat, and return whether that worked. If not, a neighbour's silence proves nothing."""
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


def _signal_within_a_tick() -> signal.struct_siginfo | None:
    """Wait up to one tick for a stop signal, and return it if one came.

    It polls: given a timeout, sigtimedwait returns a signal that nobody sent if it is interrupted past its deadline.
    """
    for _ in range(_POLLS_IN_A_TICK):
        if received := signal.sigtimedwait(STOP_SIGNALS, 0):
            return received
        time.sleep(_TICK_SECONDS / _POLLS_IN_A_TICK)
    return None
