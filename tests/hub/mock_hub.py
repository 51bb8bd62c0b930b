"""A stand-in for the Hub and its file store, on two loopback ports, that fails on request."""

import hashlib
import json
import threading
from collections import defaultdict, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "owner/model"
LISTING = "<listing>"
EXPIRED_TOKEN = "hf_stale"

Seen = namedtuple("Seen", "server method name headers")


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class MockHub:
    """Holds one repository. `faults[name]` lists what goes wrong with the next GETs of a file or
    of LISTING: a (status, headers) pair, "cut", "stall", "no range", "damaged", "long" or "html".
    """

    def __init__(self, tls=None, kind="models"):
        self.kind = kind
        self.commits = {}
        self.refs = {}
        self.page_size = 1000  # Of a tree. A revision lists no more files than that.
        self.tags = {}  # Sent in place of files' hashes.
        self.faults = defaultdict(list)
        self.seen = []
        self.closing = threading.Event()
        self.servers = []
        self.url = self._start("hub", tls)
        self.store_url = self._start("store", tls)

    def _start(self, role, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, role
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.servers.append(server)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closing.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, files, branch="main"):
        commit = git_hash(repr(files).encode())
        self.commits[commit] = files
        self.refs[branch] = commit
        return commit

    def downloads(self, name):
        """The Range header of each request for a file's content."""
        server = "store" if is_large(name) else "hub"
        return [seen.headers["Range"] for seen in self.seen if seen[:3] == (server, "GET", name)]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path
        if self.headers["Authorization"] == f"Bearer {EXPIRED_TOKEN}":
            return self.reply(401, {"X-Error-Message": "Invalid credentials in Authorization"})
        if f"/{REPOSITORY}/" not in path or ("/datasets/" in path) != (hub.kind == "datasets"):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        route, revision, *rest = path.partition(f"/{REPOSITORY}/")[2].split("/", 2)
        name = unquote(rest[0]) if rest else LISTING
        hub.seen.append(Seen(self.server.role, self.command, name, self.headers))
        commit = hub.refs.get(unquote(revision), revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if route == "revision":
            siblings = [{"rfilename": name} for name in [*files][: hub.page_size]]
            listing = {"id": REPOSITORY, "sha": commit, "siblings": siblings}
            return self.serve(LISTING, json.dumps(listing).encode(), {})
        if route == "tree":
            return self.list_tree(files)
        if name not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.resolve(path, commit, name, files[name])

    def do_HEAD(self):
        self.do_GET()

    def list_tree(self, files):
        address = urlsplit(self.path)
        query = parse_qs(address.query)
        assert query["recursive"][0].lower() == "true"
        folders = {name.rpartition("/")[0] for name in files} - {""}
        entries = [{"type": "directory", "path": name} for name in sorted(folders)]
        entries += [{"type": "file", "path": name} for name in files]
        start = int(query.get("cursor", [0])[0])
        end = start + self.server.hub.page_size
        link = f'<{self.server.hub.url}{address.path}?recursive=true&cursor={end}>; rel="next"'
        page = json.dumps(entries[start:end]).encode()
        return self.serve(LISTING, page, {"Link": link} if end < len(entries) else {})

    def resolve(self, path, commit, name, content):
        hub = self.server.hub
        if self.server.role == "store":
            return self.serve(name, content, {"ETag": '"the store has its own tags"'})
        headers = {"X-Repo-Commit": commit}
        if is_large(name):
            headers["X-Linked-Etag"] = f'"{hashlib.sha256(content).hexdigest()}"'
            headers["X-Linked-Size"] = len(content)
            return self.reply(302, headers | {"Location": hub.store_url + path})
        if not path.startswith("/moved/"):
            return self.reply(307, {"Location": "/moved" + path}, b"Moved")
        tag = hub.tags.get(name, git_hash(content))
        return self.serve(name, content, headers | {"ETag": f'W/"{tag}"'})

    def serve(self, name, content, headers):
        faults = self.server.hub.faults[name]
        fault = faults.pop(0) if faults and self.command == "GET" else None
        if isinstance(fault, tuple):
            return self.reply(*fault, b"An error page")
        wrong = {"damaged": content[::-1], "long": content + b"!", "html": b"<html>Log in</html>"}
        content = wrong.get(fault, content)
        status = 200
        if self.headers["Range"] and fault != "no range":
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            status, content = 206, content[start:]
        if fault not in ("cut", "stall"):
            return self.reply(status, headers, content)
        self.reply(status, headers | {"Content-Length": len(content)}, content[: len(content) // 2])
        if fault == "stall":
            self.server.hub.closing.wait()
        self.close_connection = True
        return None

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
