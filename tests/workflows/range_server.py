"""Serves the current folder by ranges over TLS on loopback: `range_server.py PEM`.

It runs as a process of its own, because GDAL holds the GIL in some of its requests. It prints its
port, and appends each answer's status and size to `served.log`.
"""

import base64
import re
import ssl
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

TOKEN = "f=UTF-8''a \"b@c&sig=s3cr3t/t0k3n"
LOGIN = "me:s3cr3t'a \"b/c@d#e?t0k3n"
TOGETHER = 3
requests = Counter()
waiting = threading.Barrier(TOGETHER, timeout=20)


class Handler(BaseHTTPRequestHandler):
    """`signed*` files need the token, and `private*` the login.

    `flaky*` files fail once for each range, and `dying*` for good. The pixels of `together*` files
    are refused unless `TOGETHER` requests for them are open at once.
    """

    def do_GET(self):
        name, _, query = self.path.lstrip("/").partition("?")
        asked = self.headers.get("Range", "")
        start, stop = map(int, re.findall(r"\d+", asked) or (0, 10**12))
        requests[name, asked, self.command] += 1
        if not Path(name).is_file():
            return self.answer(404)
        if name.startswith("signed") and unquote(query) != TOKEN:
            return self.answer(403)
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        if name.startswith("private") and login.decode() != LOGIN:
            return self.answer(403)
        if name.startswith("flaky") and start and requests[name, asked, self.command] == 1:
            return self.answer(503)
        if name.startswith("dying") and asked and stop > 100_000:
            return self.answer(403)
        if name.startswith("together") and start:
            try:
                waiting.wait()
            except threading.BrokenBarrierError:
                return self.answer(403)
        data = Path(name).read_bytes()
        part = data[start : stop + 1]
        span = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return self.answer(206, part, span) if asked else self.answer(200, data)

    do_HEAD = do_GET

    def answer(self, status, body=b"", span=None):
        sent = body if self.command == "GET" else b""
        with Path("served.log").open("a") as log:
            print(status, len(sent), file=log)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if span:
            self.send_header("Content-Range", span)
        self.end_headers()
        self.wfile.write(sent)


if __name__ == "__main__":
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[1])
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    print(server.server_port, flush=True)
    server.serve_forever()
