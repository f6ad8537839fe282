"""A Hub in memory, behind a mock transport. Nothing here opens a socket."""

import hashlib
import re
import sys
from pathlib import Path

import huggingface_hub

COMMIT = "c0" * 20


class Hub:
    def __init__(self):
        self.repositories, self.requests = {}, []

    def add(self, name, folder):
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        self.repositories[name] = {x.relative_to(folder).as_posix(): x.read_bytes() for x in files}

    def install(self):
        """huggingface_hub's releases use different HTTP packages."""
        self._http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]
        transport = self._http.MockTransport(self._answer)
        huggingface_hub.set_client_factory(lambda: self._http.Client(transport=transport))

    def _answer(self, request):
        self.requests.append(f"{request.method} {request.url.path}")
        name, action, rest = re.match(
            r"(?:/api/models)?/([^/]+/[^/]+)/?(\w*)/?[^/]*/?(.*)", request.url.path
        ).groups()
        files, headers = self.repositories.get(name), {"X-Repo-Commit": COMMIT}
        if files is None:
            return self._http.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        entries = [
            {
                "type": "file",
                "path": path,
                "rfilename": path,
                "size": len(x),
                "oid": hashlib.sha1(x).hexdigest(),
            }
            for path, x in files.items()
        ]
        if action in ("", "revision"):
            return self._http.Response(200, json={"id": name, "sha": COMMIT, "siblings": entries})
        if action == "tree" and not rest:
            return self._http.Response(200, json=entries)
        if action != "resolve" or rest not in files:
            return self._http.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers |= {
            "ETag": f'"{hashlib.sha1(files[rest]).hexdigest()}"',
            "Content-Length": str(len(files[rest])),
        }
        return self._http.Response(
            200, headers=headers, content=files[rest] if request.method == "GET" else b""
        )
