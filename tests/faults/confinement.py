"""Runs a function in a forked child, where a bomb, a hang or a kill harms nothing."""

import contextlib
import io
import os
import pickle
import resource
import signal
import traceback
import warnings
from pathlib import Path

import tilegrad
from tilegrad_tools.main import main

ROOM = 3 * 10**9  # with what Python and its libraries have mapped, a cap of about 4 GB


def start(function, cpu_seconds=30):
    """Gives a function that waits for the result, or for the signal that ended the child."""
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + ROOM,) * 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds,) * 2)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10 * cpu_seconds)
            try:
                outcome = function(), ""
            except BaseException:
                outcome = None, traceback.format_exc()
            with open(writer, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(writer)

    def wait():
        with open(reader, "rb") as pipe:
            data = pipe.read()
        if os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
            return signal.Signals(os.WTERMSIG(status))
        result, failure = pickle.loads(data)
        assert not failure, failure
        return result

    return wait


def confined(function, cpu_seconds=30):
    return start(function, cpu_seconds)()


def complaint(function):
    """The message of the `tilegrad.Error` that it raises, if any."""
    try:
        function()
    except tilegrad.Error as error:
        return str(error)
    return ""


def refusal(function):
    message = confined(lambda: complaint(function))
    assert isinstance(message, str), f"ended by {message!r}"
    return message


def command(*words):
    """Runs `tilegrad`, and raises the one line with which it refuses."""
    errors = io.StringIO()
    with contextlib.redirect_stderr(errors), contextlib.redirect_stdout(io.StringIO()):
        status = main(list(map(str, words)))
    if status == 2:
        (line,) = errors.getvalue().splitlines()
        raise tilegrad.Error(line)
    return status
