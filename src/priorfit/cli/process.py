"""The entry point: command dispatch, signal handling, error reporting and exit codes."""

import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from priorfit.cli.messages import (
    STDERR_DESCRIPTOR,
    STDOUT_DESCRIPTOR,
    UsageError,
    print_to_stderr,
    redirect_to_devnull,
)
from priorfit.errors import InputError

# Exit codes for an invalid or unreadable file, and for invalid options.
_EXIT_INPUT_ERROR = 1
_EXIT_USAGE_ERROR = 2
# A shell reports termination by a signal as this offset plus the signal's number.
_EXIT_SIGNAL_OFFSET = 128
# The resulting codes for SIGINT and SIGPIPE. Windows does not define the latter.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141
# Allocations between garbage collections. Imports create many long-lived objects, which the
# default threshold would scan repeatedly.
_GC_THRESHOLD = 20_000
_TERMINATION_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit."""
    # The matrices are small, and idle OpenBLAS threads spin on the cores that Polars needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # PyArrow's own allocator cannot reuse the pages that NumPy frees, which raises peak memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    gc.set_threshold(_GC_THRESHOLD)
    with _handle_termination_signals():
        exit_code = run_command(sys.argv[1:])
    if exit_code:
        # Python flushes again at exit, and would report the closed pipe or full disk again.
        redirect_to_devnull(STDOUT_DESCRIPTOR)
    # Skip the final garbage collection, which takes a tenth of a short run.
    gc.freeze()
    sys.exit(exit_code)


def run_command(arguments: Sequence[str]) -> int:
    """Run the command in `arguments`, report any error, and return the exit code."""
    try:
        _dispatch_command(arguments)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        return _EXIT_BROKEN_PIPE
    except UsageError as error:
        return _report_error(str(error), _EXIT_USAGE_ERROR)
    except InputError as error:
        return _report_error(str(error), _EXIT_INPUT_ERROR)
    except OSError as error:
        prefix = "" if error.filename is None else f"{error.filename}: "
        return _report_error(f"{prefix}{error.strerror or error}", _EXIT_INPUT_ERROR)
    except MemoryError:
        return _report_error("the input does not fit in memory", _EXIT_INPUT_ERROR)
    return 0


def _dispatch_command(arguments: Sequence[str]) -> None:
    # These imports follow the installation of the signal handlers, so they can be interrupted.
    from cyclopts import App, CycloptsError

    from priorfit.cli import denoise, minimax, regret
    from priorfit.cli.shrink import command as shrink
    from priorfit.cli.shrink_matrix import command as shrink_matrix
    from priorfit.cli.shrink_units import command as shrink_units

    app = App(
        name="priorfit",
        help="Empirical Bayes: many noisy estimates or counts in, better estimates out.",
        version=_format_version,
        # Markdown help would import a Markdown parser at start-up.
        help_format="plaintext",
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    app.command(shrink.shrink, usage=shrink.USAGE)
    app.command(shrink_units.shrink_units, usage=shrink_units.USAGE)
    app.command(shrink_matrix.shrink_matrix, usage=shrink_matrix.USAGE)
    app.command(minimax.minimax, usage=minimax.USAGE)
    app.command(regret.regret, usage=regret.USAGE)
    app.command(denoise.denoise, usage=denoise.USAGE)
    try:
        app(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        raise UsageError(" ".join(str(error).split())) from None


def _format_version() -> str:
    from importlib.metadata import version

    return f"priorfit {version('priorfit')}"


def _report_error(message: str, exit_code: int) -> int:
    print_to_stderr(f"priorfit: error: {message}")
    return exit_code


@contextmanager
def _handle_termination_signals() -> Iterator[None]:
    """Convert termination signals to KeyboardInterrupt, so that temporary files are removed."""
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        # If it is interrupted in a Python callback, Polars prints a panic and raises that instead.
        redirect_to_devnull(STDERR_DESCRIPTOR)
        raise KeyboardInterrupt

    for member in signal.Signals:
        # Windows has no SIGHUP, and under nohup it must stay ignored.
        if member.name in _TERMINATION_SIGNALS and signal.getsignal(member) != signal.SIG_IGN:
            signal.signal(member, handle_signal)
    try:
        yield
    finally:
        if received_signals:
            sys.exit(_EXIT_SIGNAL_OFFSET + received_signals[0])
