"""A local stand-in for the servers that data sets are downloaded from."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock


@contextmanager
def serving(files):
    """Yields the address and the list of requests. A file of None stalls after its headers."""
    requests, done = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(name := self.path[1:])
            self.send_response(200 if name in files else 404)
            self.end_headers()
            if (content := files.get(name, b"")) is None:
                done.wait()
            else:
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with (
        mock.patch.dict("os.environ", no_proxy="127.0.0.1"),
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", requests
        finally:
            done.set()
            server.shutdown()
