"""A process that runs the studio's slow tasks one at a time. It keeps models loaded, and cancelling kills it."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Generator
from concurrent.futures import BrokenExecutor, CancelledError, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hhi_core.errors import InputError


def _exit_with_parent() -> None:
    parent_process = multiprocessing.parent_process()
    assert parent_process is not None
    parent_process.join()
    os._exit(1)


def _initialize_process() -> None:
    """Leave Ctrl-C to the server, and exit if the server is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _call_recording_warnings(task: Callable[..., Any], *arguments: Any) -> tuple[Any, list[str]]:
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught_warnings:
        output = task(*arguments)
    return output, [str(warning.message) for warning in caught_warnings if issubclass(warning.category, UserWarning)]


@dataclass(eq=False)
class Activity:
    """A sequence of tasks, with its progress."""

    worker: Worker
    step_count: int
    label: str = ""
    completed_step_count: int = 0
    is_cancelled: bool = False
    warnings: list[str] = field(default_factory=list)

    def run_task[Output](self, label: str, task: Callable[..., Output], *arguments: Any) -> Output:
        """Run `task` in the worker as the next step, and return its output. Raise `InputError` if it is cancelled."""
        self.label = label
        output, warning_messages = self.worker.wait_for_task(self, task, *arguments)
        self.warnings += warning_messages
        self.completed_step_count += 1
        return output


class Worker:
    """The owner of the worker process, which starts on demand. The methods are thread-safe."""

    def __init__(self) -> None:
        self.activities: tuple[Activity, ...] = ()
        self._executor: ProcessPoolExecutor | None = None
        self._lock = threading.Lock()

    @contextmanager
    def start_activity(self, step_count: int = 1) -> Generator[Activity]:
        """Yield a new activity of `step_count` tasks, which is in `activities` for the duration of the context."""
        activity = Activity(self, step_count)
        with self._lock:
            self.activities += (activity,)
        try:
            yield activity
        finally:
            with self._lock:
                self.activities = tuple(other for other in self.activities if other is not activity)

    def wait_for_task[Output](
        self, activity: Activity, task: Callable[..., Output], *arguments: Any
    ) -> tuple[Output, list[str]]:
        """Run `task` for `activity`, and return its output and its warnings."""
        executor = None
        try:
            with self._lock:
                if activity.is_cancelled:
                    raise CancelledError
                context = multiprocessing.get_context("spawn")
                executor = self._executor = self._executor or ProcessPoolExecutor(1, context, _initialize_process)
                future = executor.submit(_call_recording_warnings, task, *arguments)
            return future.result()
        except (BrokenExecutor, CancelledError, MemoryError) as error:
            with self._lock:
                if isinstance(error, BrokenExecutor) and self._executor is executor:
                    self._executor = None
            crash_message = "the worker process failed, perhaps for lack of memory; try a shorter clip"
            raise InputError("Cancelled." if activity.is_cancelled else crash_message) from None

    def cancel_activities(self) -> None:
        """Kill the process, which fails the running and waiting tasks of all activities."""
        with self._lock:
            for activity in self.activities:
                activity.is_cancelled = True
            if self._executor is not None:
                self._executor.kill_workers()
                self._executor = None
