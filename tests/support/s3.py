"""S3 on loopback. Import the `bucket` fixture (`from tests.support.s3 import bucket  # noqa: F401`) and ask for it."""

import atexit
import functools
import os
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass

import fsspec
import pytest

from tests.support.processes import free_port

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
# Nothing may look for a cloud, or for the keys of whoever runs the tests.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@dataclass
class Bucket:
    """An empty bucket: `Engine(run_dir=f"{bucket.url}/run", storage_options=bucket.options)`."""

    url: str
    port: int

    @property
    def options(self):
        return options_for(self.port)

    @property
    def filesystem(self):
        """A client that shares no cache with the code under test."""
        return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False, **self.options)

    def files(self):
        """Every key, without the bucket's name."""
        return sorted(path.partition("/")[2] for path in self.filesystem.find(self.url))

    def read(self, key):
        return self.filesystem.cat_file(f"{self.url}/{key}")

    def write(self, key, data):
        self.filesystem.pipe_file(f"{self.url}/{key}", data)


def options_for(port):
    endpoint = f"http://127.0.0.1:{port}"
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint, "client_kwargs": {"region_name": "us-east-1"}}


def wait_for_port(port, process, timeout=120):
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise RuntimeError(f"{process.args} did not start listening (exit status {process.poll()}).")


@functools.cache
def moto_port():
    """Start moto's server, once for the whole session. A fixture would start one for each module that imports it."""
    port = free_port()
    server = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    atexit.register(server.wait)
    atexit.register(server.kill)
    wait_for_port(port, server)
    return port


def new_bucket(port):
    made = Bucket(f"s3://bucket-{uuid.uuid4().hex[:12]}", port)
    made.filesystem.call_s3("create_bucket", Bucket=made.url.removeprefix("s3://"))
    return made


@pytest.fixture
def bucket(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    return new_bucket(moto_port())
