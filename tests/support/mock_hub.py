"""Enough of the hub's HTTP interface, on loopback, to download from."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
TOKEN = "a-test-token"


def variables(endpoint, home, **others):
    """Return the environment of a process that knows only this hub, and caches in `home`."""
    isolated = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "NO_PROXY": "*"}
    return {"HF_ENDPOINT": endpoint, "HF_TOKEN": "", "HF_HUB_OFFLINE": "0", **isolated, **others}


@contextmanager
def mock_hub(files, stalls=()):
    """Serve `files`, by name, as `org/open` and as `org/gated`, and yield the endpoint.

    The download of a file that `stalls` names stops halfway.
    """
    closed = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
            match parts:
                case ["org", "open" | "gated", "revision" | "resolve", revision, *_] if (
                    revision not in ("main", "v1", COMMIT)
                ):
                    self.reply(404, error="RevisionNotFound")
                case ["org", "gated", "resolve", *_] if TOKEN not in str(self.headers):
                    self.reply(403, error="GatedRepo")
                case [_, _, "resolve", _, *path] if "/".join(path) not in files:
                    self.reply(404, error="EntryNotFound")
                case ["org", "open" | "gated", "resolve", _, *path]:
                    self.reply(200, files["/".join(path)].read_bytes())
                case ["org", "open" | "gated", "tree", *_]:
                    self.reply(200, json.dumps([entry(name) for name in files]).encode())
                case ["org", "open" | "gated" as name, *_]:
                    siblings = [{"rfilename": name} for name in files]
                    info = {"id": f"org/{name}", "sha": COMMIT, "siblings": siblings}
                    self.reply(200, json.dumps(info).encode())
                case _:
                    self.reply(404, error="RepoNotFound")

        do_HEAD = do_GET

        def reply(self, status, body=b"", error=""):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("X-Error-Code", error)
            self.end_headers()
            if self.command == "GET" and self.path.endswith(tuple(stalls)):
                self.wfile.write(body[: len(body) // 2])
                closed.wait()
            elif self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    def entry(name):
        content = files[name].read_bytes()
        oid = hashlib.sha1(content).hexdigest()
        return {"type": "file", "path": name, "size": len(content), "oid": oid}

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            closed.set()
            server.shutdown()
