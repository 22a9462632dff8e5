import re
import subprocess
import time
from contextlib import contextmanager
from typing import NamedTuple

import httpx
from helpers import command

QUICK_MODEL = ["backbone=tiny", "image_size=32", "dataset.groups=none"]


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    token: str | None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"


@contextmanager
def serving(name, *keys, **options):
    """Runs `serve` or `label` on a free port."""
    with subprocess.Popen(command(name, *keys, "port=0"), stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            port, token = re.search(r":(\d+)/(?:\?token=(\S+))?", process.stdout.readline()).groups()
            server = Server(process, int(port), token)
            httpx.get(f"{server.url}health", timeout=30)
            yield server
        finally:
            process.kill()


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result
