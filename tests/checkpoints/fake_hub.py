"""As much of the Hugging Face hub's HTTP interface as its client needs to list and download one repository."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "someone/tiny"


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class FakeHub(ThreadingHTTPServer):
    def __init__(self, revisions):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions = revisions  # each one's folder, by its name
        self.refusal = None  # a status and an error code, for every request
        self.requests = 0
        self.downloads = []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if hub.refusal:
            return self.refuse(*hub.refusal)
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models").removeprefix(f"/{NAME}")
        action, revision, *file = (path.strip("/") or "revision/main").split("/", 2)
        revision = next((name for name in hub.revisions if revision in (name, commit_of(name))), None)
        if revision is None:
            return self.refuse(404, "RevisionNotFound")
        folder = hub.revisions[revision]
        if action == "revision":
            return self.reply(json.dumps({"id": NAME, "sha": commit_of(revision)}).encode())
        if action == "tree":
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            listing = [{"type": "file", "path": name, "size": (folder / name).stat().st_size} for name in files]
            return self.reply(json.dumps([entry | {"oid": "0" * 40} for entry in listing]).encode())
        if not (folder / file[0]).exists():
            return self.refuse(404, "EntryNotFound")
        if self.command == "GET":
            hub.downloads.append(file[0])
        data = (folder / file[0]).read_bytes()
        return self.reply(data, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit_of(revision)})

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.reply(b"", {"X-Error-Code": code}, status)

    def reply(self, body, headers=None, status=200):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
