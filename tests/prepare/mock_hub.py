"""A Hugging Face hub on loopback, with the two routes that a download uses."""

import hashlib
import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/(?:models/)?(?P<repo>.+)/revision/(?P<revision>[^/]+)")
_FILE = re.compile(r"/(?P<repo>.+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


@dataclass
class Repo:
    # Each revision's files by name.
    revisions: dict = field(default_factory=dict)
    token: str = ""
    # The name of a file that is answered with 403.
    forbidden: str = ""

    def commit(self, revision):
        return hashlib.sha1(repr(self.revisions[revision]).encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # By "owner/name" or "datasets/owner/name".
        self.repos = {}
        self.downloads = []
        self.trickles = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.trickles:
            return self._trickle()
        path = urlsplit(self.path).path
        route = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        repo = route and self.server.repos.get(route["repo"])
        if not repo or (repo.token and self.headers["Authorization"] != f"Bearer {repo.token}"):
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        wanted = unquote(route["revision"])
        revision = next((r for r in repo.revisions if wanted in (r, repo.commit(r))), None)
        if revision is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files, commit = repo.revisions[revision], repo.commit(revision)
        if route.re is _INFO:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": route["repo"], "sha": commit, "siblings": siblings}
            return self._reply(200, {}, json.dumps(info).encode())
        name = unquote(route["file"])
        if name == repo.forbidden:
            return self._reply(403, {})
        if self.command == "GET":
            self.server.downloads.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}
        return self._reply(200, headers, files[name])

    do_HEAD = do_GET

    def _trickle(self):
        self.send_response(200)
        self.end_headers()
        with suppress(OSError):
            while self.wfile.write(b" "):
                time.sleep(0.05)

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_args):
        pass
