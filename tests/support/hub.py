"""A Hugging Face Hub on loopback, for the real client to talk to."""

import hashlib
import http.server
import json
import os
import shutil
import threading
from urllib.parse import urlsplit

COMMIT = "1" * 40
OLD_COMMIT = "2" * 40


class Hub(http.server.ThreadingHTTPServer):
    """`with Hub({"maker/model": folder}) as hub:` serves those, and refuses every other model.

    `asked` lists the paths of the requests so far. Set `failure` to a status to fail them all.
    A folder named "maker/model@old" is that model's branch `old`, which is at `OLD_COMMIT`.
    """

    def __init__(self, models):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models, self.asked, self.failure = models, [], None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def environment(self, home):
        """The variables for a process that knows only this Hub, and keeps its cache in `home`."""
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home)}
        ours |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        theirs = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_")
        return {
            key: value for key, value in os.environ.items() if not key.startswith(theirs)
        } | ours


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        parts = path.removeprefix("/api/models").strip("/").split("/")
        model = "/".join(parts[:2])
        if self.server.failure or model not in self.server.models:
            self._head(self.server.failure or 403, 0)
            return
        revision = parts[3] if parts[3:] else "main"
        old = revision in ("old", OLD_COMMIT) and f"{model}@old" in self.server.models
        if not old and revision not in ("main", COMMIT):
            self._head(404, 0, {"X-Error-Code": "RevisionNotFound"})
            return
        folder, commit = self.server.models[model + "@old" * old], OLD_COMMIT if old else COMMIT
        files = {file.name: file for file in folder.iterdir()}
        match parts[2:]:
            case ["resolve", _, name] if name in files:
                self._file(files[name], commit)
            case ["tree", *_]:
                self._json([_entry(file) for file in files.values()])
            case [] | ["revision", _]:
                siblings = [{"rfilename": name} for name in files]
                self._json({"id": model, "sha": commit, "siblings": siblings})
            case _:
                self._head(404, 0)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _file(self, file, commit):
        entry = _entry(file)
        self._head(200, entry["size"], {"X-Repo-Commit": commit, "ETag": f'"{entry["oid"]}"'})
        if self.command == "GET":
            with file.open("rb") as source:
                shutil.copyfileobj(source, self.wfile)

    def _json(self, value):
        body = json.dumps(value).encode()
        self._head(200, len(body))
        self.wfile.write(body)

    def _head(self, status, length, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()


def _entry(file):
    oid = hashlib.sha1(str(file).encode()).hexdigest()
    return {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": oid}
