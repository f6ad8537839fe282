"""The real server, in a process of its own on loopback."""

import json
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, process, log, key):
        self.process, self._log, self._key, lines = process, log, key, ""
        while not lines.rstrip().endswith("}"):
            lines += (line := process.stdout.readline())
            assert line, self.log()
        self.ready = json.loads(lines)
        self.client = openai.OpenAI(
            base_url=self.ready["url"], api_key=key or "none", max_retries=0, timeout=120
        )

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def fetch(self, path, body=None, **headers):
        """For what the official client would not send. Returns the status, the text and the headers."""
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = ({"Authorization": f"Bearer {self._key}"} if self._key else {}) | headers
        request = urllib.request.Request(self.ready["url"].removesuffix("/v1") + path, body, headers)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode(), response.headers

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return sum(
            x.value for family in families for x in family.samples if (x.name, x.labels) == (name, labels)
        )

    def wait_for(self, name, value):
        for _ in range(600):
            if self.metric(name) == value:
                return
            time.sleep(0.05)
        raise AssertionError(f"{name} is {self.metric(name)}, not {value}")


@contextmanager
def serving(folder, *options, key=None):
    command = [sys.executable, "-c", "from twinyoke.cli import main; main()", "serve", str(folder), "--json"]
    command += [
        "--port",
        "0",
        "--device",
        "cpu",
        "--served-name",
        "tiny",
        *options,
        *(["--api-key", key] if key else []),
    ]
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield Server(process, log, key)
        finally:
            process.kill()
