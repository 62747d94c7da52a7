from pathlib import Path

import psutil

from tests.support.servers import wait_until


class Family:
    """Everything that the running `serve` in `process` has started or made."""

    def __init__(self, process):
        root = psutil.Process(process.pid)
        keeper = wait_until(lambda: [p for p in root.children(recursive=True) if "keeper" in p.cmdline()], 60)[0]
        (self.engine,) = (child for child in keeper.parent().children() if child != keeper)
        self.processes = root.children(recursive=True)
        self.scratch = Path(keeper.cmdline()[-1])
        assert self.scratch.is_dir()

    def check_gone(self):
        def alive(process):
            try:
                return process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        wait_until(lambda: not any(map(alive, self.processes)) and not self.scratch.exists())
