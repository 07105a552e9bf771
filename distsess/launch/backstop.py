"""Lets SIGTERM end this process when its main thread cannot.

Python runs a signal handler only once the main thread is back from native code. So the signal is
also written to a pipe, which a thread hears. Native code that keeps Python's lock stops that
thread too, so the pipe leads through a small process, which can still kill this one.

That process runs this file, which therefore imports only the standard library.
"""

import os
import select
import signal
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

INTERRUPTED = 75
UNWINDING_SECONDS = 5.0
"""How long the main thread has to leave by itself once its time is up."""
_TICK_SECONDS = 0.25
_SECONDS = struct.Struct("d")
_LAST_WORDS = (
    b"SIGTERM: the process is stuck, so it was ended. The last commit is whole. "
    b"To wait longer for a slow step, set cluster.timeout higher.\n"
)


@contextmanager
def backstop(on_sigterm: Callable[[], None], seconds_left: Callable[[], float]) -> Iterator[None]:
    """For the main thread, with a Python handler for SIGTERM. An inner one replaces an outer.

    Another thread calls both functions, the second at every tick. After a SIGTERM, the process
    exits once that has fallen to `-UNWINDING_SECONDS`.
    """
    with ExitStack() as stack:
        heard, told = os.pipe()
        stack.callback(os.close, told)
        os.set_blocking(told, False)
        try:
            guard = subprocess.Popen(
                [sys.executable, "-IS", __file__, str(os.getpid()), str(heard)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[heard],
                start_new_session=True,
            )
        finally:
            os.close(heard)
        stack.enter_context(guard)
        outer = signal.set_wakeup_fd(told, warn_on_full_buffer=False)
        arguments = (guard, outer, on_sigterm, seconds_left)
        listener = threading.Thread(target=_listen, args=arguments, daemon=True)
        listener.start()
        stack.callback(listener.join)
        stack.callback(guard.kill)
        stack.callback(signal.set_wakeup_fd, outer)
        yield


def _listen(
    guard: subprocess.Popen[bytes],
    outer: int,
    on_sigterm: Callable[[], None],
    seconds_left: Callable[[], float],
) -> None:
    assert guard.stdin and guard.stdout
    terminated, ready = False, select.poll()
    ready.register(guard.stdout, select.POLLIN)
    with suppress(OSError):
        while True:
            if ready.poll(_TICK_SECONDS * 1000):
                if not (number := guard.stdout.read(1)):
                    return
                if number[0] == signal.SIGTERM:
                    terminated = True
                    on_sigterm()
                elif number[0] != signal.SIGINT and outer != -1:
                    os.write(outer, number)  # an event loop's, say
            left = seconds_left() + UNWINDING_SECONDS
            if terminated and left <= 0:
                with suppress(OSError):
                    os.write(2, _LAST_WORDS)
                os._exit(INTERRUPTED)
            guard.stdin.write(_SECONDS.pack(left))


def _guard(parent: int, signals: int) -> None:
    """Passes signals on. After a SIGTERM, a parent that falls silent has what it last asked for."""
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a supervisor may signal every process
        signal.signal(number, signal.SIG_IGN)
    terminated, allowed, silence = False, UNWINDING_SECONDS, 0.0
    ready = select.poll()
    for source in (0, signals):
        ready.register(source, select.POLLIN)
    while os.getppid() == parent:
        events = ready.poll(_TICK_SECONDS * 1000)
        for source, _ in events:
            if not (data := os.read(source, _SECONDS.size)):
                return
            if source == signals:
                terminated |= signal.SIGTERM in data
                os.write(1, data)
            else:
                allowed, silence = _SECONDS.unpack(data)[0], 0.0
        if terminated and not events:  # counted in ticks, so that a frozen job is not charged
            silence += _TICK_SECONDS
            if silence > max(allowed, 0) + 1:
                with suppress(OSError):
                    os.write(2, _LAST_WORDS)
                os.kill(parent, signal.SIGKILL)
                return


# A forked child inherits the pipe, and a SIGTERM meant for it must not be taken for ours.
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    signal.set_wakeup_fd(-1)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)

if __name__ == "__main__":
    with suppress(BrokenPipeError):
        _guard(int(sys.argv[1]), int(sys.argv[2]))
