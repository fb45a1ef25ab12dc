"""A progress bar that appears only at a terminal, and only after a delay."""

import os
import sys
import threading
from contextlib import suppress
from typing import Self, TextIO

# A run that is shorter than this many seconds shows no bar.
_DELAY_SECONDS = 0.5
# Interval between redraws, in seconds.
_REFRESH_SECONDS = 0.1


class ProgressBar:
    """A context manager that shows the current stage on standard error.

    A background thread imports Rich and draws the bar, so a short run does neither.
    """

    def __init__(self) -> None:
        self._stage: tuple[str, int | None] = ("Reading", None)
        self._completed_steps = 0
        self._close_event = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        # Some editors' consoles report isatty() but have no file descriptor.
        with suppress(OSError, ValueError, AttributeError):
            if sys.stderr.isatty():
                # A duplicate descriptor keeps the bar visible while standard error is redirected.
                terminal = os.fdopen(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding)
                self._thread = threading.Thread(
                    target=self._draw_after_delay, args=[terminal], daemon=True
                )
                self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start_stage(self, description: str, total: int | None = None) -> None:
        """Start a stage of `total` steps, or of unknown length."""
        self._completed_steps = 0
        self._stage = (description, total)

    def advance(self, steps: int) -> None:
        """Record that `steps` more steps of the current stage are complete."""
        self._completed_steps += steps

    def close(self) -> None:
        """Erase the bar and stop its thread."""
        self._close_event.set()
        if self._thread is not None:
            self._thread.join()

    def _draw_after_delay(self, terminal: TextIO) -> None:
        with terminal:
            if not self._close_event.wait(_DELAY_SECONDS):
                self._draw_until_closed(terminal)

    def _draw_until_closed(self, terminal: TextIO) -> None:
        from rich.console import Console
        from rich.progress import Progress

        progress = Progress(
            console=Console(file=terminal),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        with progress:
            while not self._close_event.is_set():
                stage = self._stage
                task = progress.add_task(stage[0], total=stage[1], completed=self._completed_steps)
                while not self._close_event.wait(_REFRESH_SECONDS) and self._stage is stage:
                    progress.update(task, completed=self._completed_steps, refresh=True)
                progress.remove_task(task)
