"""Object stores: SeaweedFS, which `make` installs, an emulator of Google's, and a proxy that injects faults."""

import http.client
import json
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import s3fs

from tests.support.jobs import until

WEED = Path(__file__).parents[2] / ".cache/seaweedfs/bin/weed"
KEY, SECRET = "kuberl", "not-a-secret"


class Store:
    """It has one bucket, `runs`. `env` holds the variables that reach it, with a key to `runs/team` alone."""

    def __init__(self, folder, host="127.0.0.1"):
        folder.mkdir()
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        rights = [f"{action}:runs/team/*" for action in ("Read", "Write", "List")]
        team = {"name": "team", "credentials": [{"accessKey": "team", "secretKey": SECRET}], "actions": rights}
        (folder / "users.json").write_text(json.dumps({"identities": [user, team]}))
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._folder, self._held = folder, {name: socket.socket() for name in names}
        for each in self._held.values():
            # Kept bound, so that nothing else is given the port.
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind((host, 0))
        flags = {name: each.getsockname()[1] for name, each in self._held.items()}
        flags |= {"ip": host, "ip.bind": host, "dir": folder, "s3": "true", "s3.config": folder / "users.json"}
        flags |= {"s3.port.iceberg": 0, "master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 40}
        self._command = [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]
        url = f"http://{host}:{flags['s3.port']}"
        self.env = {"AWS_ACCESS_KEY_ID": "team", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": url}
        self.client = s3fs.S3FileSystem(endpoint_url=url, key=KEY, secret=SECRET, use_listings_cache=False)

    def __enter__(self):
        self._start()
        self.client.mkdir("runs")
        return self

    def __exit__(self, *_):
        self._kill()
        for each in self._held.values():
            each.close()

    def restart(self, after):
        self._kill()
        time.sleep(after)
        self._start()

    def _start(self):
        def listens():
            assert self._server.poll() is None, (self._folder / "log").read_text()
            with socket.socket() as probe:
                return not probe.connect_ex(self._held["s3.port"].getsockname())

        with (self._folder / "log").open("a") as log:
            # With no variables, since it would make an admin of the key in them.
            self._server = subprocess.Popen(self._command, stdout=log, stderr=log, cwd=self._folder, env={})
        until(listens)

    def _kill(self):
        self._server.kill()
        self._server.wait()


class Proxy(ThreadingHTTPServer):
    """`meddle(request, forward)` answers each request with a status, or with what `forward()` gives."""

    def __init__(self, url, meddle):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def answer(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                found = meddle(self, self.forward)
                status, headers, body = (found, {}, b"") if isinstance(found, int) else found
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def forward(self, path=None):
                """With `path`, a GET of that in place of the request."""
                store = http.client.HTTPConnection(url.removeprefix("http://"))
                store.request(*(("GET", path) if path else (self.command, self.path, self.body, self.headers)))
                with store.getresponse() as answer:
                    kept = {name.title(): value for name, value in answer.getheaders()}
                    kept.pop("Transfer-Encoding", None)
                    return answer.status, kept, answer.read()

            def log_message(self, *_):
                pass

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
