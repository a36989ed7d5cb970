"""Runs the functions of stock_programs.py, each in a process of its own, as TensorFlow's clients and servers are.

Importing TensorFlow takes seconds, so one parent does it once and forks. It reads a request from each line
of its standard input, and answers with a line.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import traceback

_SECONDS = 240


class Programs:
    def __init__(self, process):
        self._process = process

    def _ask(self, name, arguments, wait):
        print(json.dumps([name, arguments, wait]), file=self._process.stdin, flush=True)
        failure, result = json.loads(self._process.stdout.readline())
        assert not failure, failure
        return result

    def run(self, name, *arguments):
        """What the program returns."""
        return self._ask(name, arguments, True)

    def start(self, name, *arguments):
        """Leaves the program running until all are stopped."""
        self._ask(name, arguments, False)


@contextlib.contextmanager
def programs(prefix=()):
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2", "KERAS_BACKEND": "tensorflow"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*prefix, sys.executable, __file__], env=environment, process_group=0, **pipes) as process:
        try:
            yield Programs(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def _run(program, arguments, answer):
    try:
        outcome = json.dumps([None, program(*arguments)])
    except BaseException:
        outcome = json.dumps([traceback.format_exc(), None])
    if answer is not None:
        print(outcome, file=answer, flush=True)
    os._exit(0)


def _serve():
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import stock_programs

    for line in sys.stdin:
        name, arguments, wait = json.loads(line)
        if not (child := os.fork()):
            signal.alarm(_SECONDS if wait else 0)
            _run(getattr(stock_programs, name), arguments, answer if wait else None)
        if not wait:
            print(json.dumps([None, None]), file=answer, flush=True)
        elif status := os.waitpid(child, 0)[1]:
            print(json.dumps([f"{name} ended with {os.waitstatus_to_exitcode(status)}", None]), file=answer, flush=True)


if __name__ == "__main__":
    _serve()
