"""The command as a real process, forked from one that has already imported the libraries.

Importing them is half of a tiny run's time. This has the part of `Popen` that the tests use.
"""

import atexit
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("tests.forked", "jax", "flax.nnx", "optax", "orbax.checkpoint", "hydra", "scipy.stats"),
        "transformers.models.auto.tokenization_auto",
    ]
)
# Those libraries read other variables when they are imported, so a change to one needs `Popen`.
READ_LATE = ("XLA_FLAGS", "WANDB_", "ORPO_EXP_", "NETRC", "COMP_LINE")


class Forked:
    def __init__(self, words, cwd, environment):
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        details = (words, str(cwd or os.getcwd()), environment, self._output.name)
        self._process = _CONTEXT.Process(target=_run, args=details)
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    @property
    def pid(self):
        return self._process.pid

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self._process.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("orpo-exp", timeout)
        with self._output:
            return self._output.read(), None


def _run(words, cwd, environment, output):
    gc.freeze()  # A collection would copy every page that is shared with the server.
    gc.set_threshold(100_000)
    os.environ.clear()
    os.environ.update(environment, GLIBC_TUNABLES="glibc.malloc.hugetlb=0")
    os.chdir(cwd)
    file = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(file, stream)
    sys.argv = ["__main__.py", *words]
    sys.orig_argv = [sys.executable, "-m", "orpo_exp", *words]
    from orpo_exp.cli.main import main

    status = main()
    # multiprocessing ends its children without these two.
    threading._shutdown()
    atexit._run_exitfuncs()
    # Newer Pythons drop the exit handlers of preloaded libraries. JAX's keeps process 0, which is
    # the coordinator, alive until the other hosts have left.
    import jax

    jax.distributed.shutdown()
    sys.exit(status)
