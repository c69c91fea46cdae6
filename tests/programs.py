"""Runs Python programs in real processes that have torch and Lightning loaded already, which saves seconds each."""

import atexit
import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import resource
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.ranks import start_process

PACKAGE = "DDPX_TEST_PACKAGE"  # the name of the one that the Trainer comes from
NO_SPARES = "DDPX_TEST_NO_SPARES"  # with this variable set, whatever a program starts is a new interpreter
SPARES = "DDPX_TEST_SPARES"  # how many of the processes that it starts are loaded already


class Program:
    """Like `subprocess.Popen([sys.executable, *arguments])`, in a session of its own, with all its output in `log`.

    `host` names a network namespace to run in.
    """

    def __init__(self, arguments, cwd, log, environment=None, host=None, simulated=False):
        log.touch()
        command = list(map(str, arguments)), str(cwd), os.environ | (environment or {})
        file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._process = start_process(_be, (command, str(log), file_limit, host), simulated)
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self):
        self._process.join()
        return self._process.exitcode


def living_processes(leaders, log, argument=None):
    """Those that share the session of one of the leaders, write to their log, or have that in their command line."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, session = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
            ours = int(folder.name) in leaders or int(session) in leaders
            ours = ours or (argument is not None and f"\0{argument}\0" in (folder / "cmdline").read_text())
            ours = ours or (folder / "fd/1").readlink() == log.resolve()
            if ours and state != "Z":
                found.append(int(folder.name))
    return found


def run_python(arguments, cwd, environment=None):
    """The exit status, and everything that the program printed."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        status = Program(arguments, cwd, log, environment).wait()
        return status, log.read_text()


def output_of(arguments, cwd):
    status, output = run_python(arguments, cwd)
    assert status == 0, output
    return output


def _be(command, log, file_limit, host):
    gc.freeze()  # or the collector would copy every page that is shared with the server
    os.setsid()
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, file_limit)
    if host is not None:
        enter_network_namespace(host)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)  # or loader workers would each need a server of their own
    torch.set_num_threads(1)
    _run(*command)


def enter_network_namespace(name):
    with Path("/var/run/netns", name).open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {name}")


def _run(arguments, cwd, environment):
    """Do what `python *arguments` does, and exit."""
    from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only  # xdist's own process needs no Lightning

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    rank_zero_only.rank = _get_rank() or 0  # Lightning reads it on import
    if NO_SPARES not in environment and "LOCAL_RANK" not in environment:
        for _ in range(int(environment.get(SPARES, 2))):
            _Popen.fork_a_spare()
        subprocess.Popen = _Popen

    status = 0
    try:
        _run_main([argument for argument in arguments if argument != "-u"])
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _run_main(arguments):
    if arguments[0] == "-m":
        sys.argv[:] = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = arguments
        runpy.run_path(arguments[0], run_name="__main__")


class _Popen(subprocess.Popen):
    """Gives a launcher's Python command to a child that was forked before the program began, in place of an exec.

    The launcher's own code all runs, and the rank is its real child, to be watched, signalled and killed.
    """

    spares = ()

    @classmethod
    def fork_a_spare(cls):
        theirs, ours = os.pipe()
        if pid := os.fork():
            os.close(theirs)
            cls.spares += ((pid, ours),)
            return
        for pipe in (ours, *(pipe for _, pipe in cls.spares)):
            os.close(pipe)
        cls.spares = ()
        with os.fdopen(theirs, "rb") as pipe:
            order = pipe.read()
        if not order:  # the program has ended without a use for it
            os._exit(0)
        command, new_session = pickle.loads(order)
        if new_session:
            os.setsid()
        _run(*command)

    def __init__(self, args, *rest, **options):
        given = {name for name, value in options.items() if value is not None}
        self._is_plain = not rest and given <= {"cwd", "env", "start_new_session"}
        self._new_session = options.get("start_new_session", False)
        super().__init__(args, *rest, **options)

    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        if not (_Popen.spares and self._is_plain and args[0] == sys.executable):
            super()._execute_child(args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest)
            return
        (self.pid, descriptor), _Popen.spares = _Popen.spares[0], _Popen.spares[1:]
        self._child_created = True
        command = list(map(str, args[1:])), cwd or Path.cwd(), dict(os.environ if env is None else env)
        with os.fdopen(descriptor, "wb") as pipe:
            pickle.dump((command, self._new_session), pipe)
