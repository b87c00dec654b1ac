"""A proxy in front of a loopback server, which answers 503, or slowly, when told to."""

import http.client
import math
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.down_until, self.status, self.code = 0.0, 503, "ServiceUnavailable"
        self.refused = 0
        self.delays = {}
        """Seconds that the next upload of a file takes, by its name."""

    def go_down(self, seconds=math.inf):
        self.down_until = time.monotonic() + seconds

    @property
    def is_down(self):
        return time.monotonic() < self.down_until


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if proxy.is_down:
            proxy.refused += 1
            # Real servers quote the key too.
            message = f"Refused {self.headers.get('Authorization')}"
            data = f"<Error><Code>{proxy.code}</Code><Message>{message}</Message></Error>".encode()
            status, headers = proxy.status, [("Content-Length", len(data))]
        else:
            if self.command == "PUT":
                time.sleep(proxy.delays.pop(self.path.rpartition("/")[2], 0))
            upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = upstream.getresponse()
            status, headers, data = answer.status, answer.getheaders(), answer.read()
            upstream.close()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def handle(self):
        with suppress(ConnectionError):
            super().handle()


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
