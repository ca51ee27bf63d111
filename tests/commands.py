"""Running commands: for real, or in this process with kernels forked from the warm one."""

import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from unittest.mock import patch

from IPython import InteractiveShell
from warm import start

from affection_lib import cli
from affection_lib.base import hardware
from affection_lib.report.contents import CONTENTS
from affection_lib.results import sweep
from affection_lib.results.stages import STAGES


def program(root, module, *arguments, java=True):
    environment = os.environ | {"AFFECTION_ROOT": str(root), "HF_HUB_OFFLINE": "1"}
    environment |= {"PYTHONHASHSEED": "random"} | ({} if java else {"AFFECTION_JAVA": "false"})
    line = [sys.executable, "-m", module, *arguments]
    return subprocess.run(line, cwd=root, env=environment, capture_output=True, text=True)


def command(root, *arguments, java=True):
    """`affection`, with papermill and a kernel to a notebook, but without their imports' time."""
    variables = {"AFFECTION_ROOT": str(root)} | ({} if java else {"AFFECTION_JAVA": "false"})
    with (
        chdir(root),
        patch.dict(os.environ, variables),
        patch("sys.argv", ["affection", *map(str, arguments)]),
        patch("jupyter_client.provisioning.local_provisioner.launch_kernel", WarmKernel),
        patch("affection_lib.results.pipeline._device", _device_here),
        redirect_stdout(StringIO()) as stdout,
        redirect_stderr(StringIO()) as stderr,
    ):
        try:
            cli.main()
        except SystemExit as end:
            code = end.code or 0
    if isinstance(code, str):  # as Python itself ends
        code = stderr.write(code) and 1
    return subprocess.CompletedProcess(arguments, code, stdout.getvalue(), stderr.getvalue())


def _device_here(run):
    """A real run asks another process, which has to import torch."""
    with hardware.using(run.settings.hardware):
        return hardware.describe()


def executed(result):
    assert result.returncode == 0, result.stderr
    return [name for name in STAGES if f"{name}: done" in result.stderr]


class WarmKernel:
    """What jupyter_client uses of a Popen."""

    stdin = stdout = stderr = None

    def __init__(self, line, env, **_):
        options = line[line.index("ipykernel_launcher") + 1 :]
        self.process = start(_serve, options, dict(env), os.getcwd())  # noqa: PTH109
        self.pid = self.process.pid
        while os.getpgid(self.pid) != self.pid:  # signals go to its group, which must not be ours
            time.sleep(0.01)

    def poll(self):
        return self.process.exitcode

    wait = poll  # it is called only once `poll` has answered


def _serve(options, environment, folder):
    from ipykernel.kernelapp import launch_new_instance

    os.setsid()
    multiprocessing.current_process().daemon = False  # a notebook may start a pool
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    launch_new_instance(options)


def figures(root, *arguments, parts=("table_2",)):
    """`affection figures`, for only these parts of the report, since drawing is slow."""
    with patch.dict(CONTENTS, {name: CONTENTS[name] for name in parts}, clear=True):
        result = command(root, "figures", *arguments)
    assert result.returncode == 0, result.stderr
    return result


def in_this_process(run, stages):
    """What a sweep's own processes do, without their imports' time."""
    with patch.dict(os.environ), patch("sys.path", list(sys.path)):
        try:
            sweep._execute(run.profile, run.overrides, stages)
        finally:
            InteractiveShell.clear_instance()
