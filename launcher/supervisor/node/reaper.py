"""The parent process of a command. It kills all descendants when the command ends or the supervisor dies.

It is a subreaper, so it inherits whatever the command orphans, and it notices the supervisor's death, even by
`kill -9`, when their socket closes. Run as `python -I -S reaper.py FD PSUTIL_FOLDER COMMAND...`. It starts
with every attempt, so it imports little.
"""

import _signal as signal  # type: ignore[import-not-found,unused-ignore]
import os
import select
import sys
import time

IGNORED_VARIABLE = "LAUNCHER_IGNORED_SIGNALS"  # the numbers of signals that the command starts out ignoring
PR_SET_CHILD_SUBREAPER = 36
LINGER = 3.0  # seconds that helpers get to end by themselves after a clean exit


def main(supervisor: int, psutil_folder: str, argv: list[str]) -> None:
    os.set_inheritable(supervisor, False)
    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    # A scheduler may signal every process of a job. Handlers, unlike SIG_IGN, are not inherited.
    for name in ("SIGCHLD", "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), lambda *_: None)
    for number in os.environ.pop(IGNORED_VARIABLE, "").split():
        signal.signal(int(number), signal.SIG_IGN)
    if sys.platform == "linux":
        import ctypes

        # Orphans, such as the ranks of a killed torchrun, become our children and not init's.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    code = _watch(argv, supervisor, wake)
    try:
        os.write(supervisor, b"%d\n" % code)
    except OSError:
        code = -1  # the supervisor is gone
    patience = time.monotonic() + (LINGER if code == 0 else 0.005)
    while _reap() is not None:
        if time.monotonic() > patience:
            _kill_descendants(psutil_folder)
        time.sleep(0.005)


def _watch(argv: list[str], supervisor: int, wake: int) -> int:
    try:
        child = os.posix_spawnp(argv[0], argv, os.environ, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        print(f"{argv[0]}: {'command not found' if missing else error.strerror}", file=sys.stderr)
        return 127 if missing else 126
    while child not in (ended := _reap() or {}):
        if (
            supervisor in select.select([supervisor, wake], [], [])[0]
        ):  # nothing is ever sent, so this is its end
            return -signal.SIGKILL
        os.read(wake, 4096)
    return ended[child]


def _reap() -> dict[int, int] | None:
    """The exit codes of the children that have ended. None when there were none to wait for."""
    ended = {}
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    except ChildProcessError:
        return ended or None
    return ended


def _kill_descendants(psutil_folder: str) -> None:
    if psutil_folder not in sys.path:
        sys.path.append(psutil_folder)
    from contextlib import suppress

    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
    os._exit(0)
