"""A real MinIO server on 127.0.0.1."""

import os
import shutil
import subprocess
import time
import urllib.request

from tests.support.data import absent
from tests.support.ranks import free_port


class Minio:
    def __init__(self, folder):
        self.program = shutil.which("minio") or absent("`minio` is not on PATH")
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        settings = {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        }
        command = [self.program, "server", self.folder, "--quiet", "--address", self.url[7:]]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, env=os.environ | settings, **quiet)
        for _ in range(300):
            try:
                urllib.request.urlopen(f"{self.url}/minio/health/cluster", timeout=1).close()
                return
            except OSError:
                time.sleep(0.1)
        raise TimeoutError("MinIO did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()
