"""A process that calls the functions that it is given, and keeps what they put in `held`."""

import multiprocessing
import os
import signal
import time
from multiprocessing.reduction import ForkingPickler

held = {}


def serve(pipe):
    while True:
        data = pipe.recv_bytes()
        try:
            function, arguments = ForkingPickler.loads(data)
            result = function(*arguments)
        except Exception as error:
            result = error
        pipe.send(result)
        function = arguments = result = None


class Child:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, function, *arguments):
        self.ask(function, *arguments)
        return self.answer()

    def ask(self, function, *arguments):
        self._pipe.send((function, arguments))

    def has_answered(self, timeout):
        return self._pipe.poll(timeout)

    def answer(self):
        assert self.has_answered(60)
        if isinstance(answer := self._pipe.recv(), Exception):
            raise answer
        return answer

    def stop(self):
        """Its other threads run on until the one that takes the signal has had a processor."""
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def drop(*names):
    for name in names or list(held):
        del held[name]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
