"""Runs `python -m module` in a real process that has torch and Lightning loaded already, which saves seconds."""

import atexit
import os
import resource
import runpy
import signal
import sys
import traceback

import torch

from tests.ranks import CONTEXT


class Program:
    """Like `subprocess.Popen`, in a session of its own, with all its output in the file `log`."""

    def __init__(self, module, arguments, cwd, log, environment=None):
        log.touch()
        state = str(cwd), str(log), os.environ | (environment or {}), resource.getrlimit(resource.RLIMIT_FSIZE)
        self._process = CONTEXT.Process(target=_be, args=(module, list(map(str, arguments)), *state))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self):
        self._process.join()
        return self._process.exitcode


def _be(module, arguments, cwd, log, environment, file_limit):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, file_limit)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    sys.argv[1:] = arguments
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except (Exception, KeyboardInterrupt):
        traceback.print_exc()
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them
