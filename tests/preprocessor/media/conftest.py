"""Web servers on the loopback address, for the tests of fetching."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Site(ThreadingHTTPServer):
    """`pages` maps a path to the chunks of its raw response; `asked` lists the paths that were requested."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages, self.asked, self.closing = {}, [], threading.Event()
        self.host = f"127.0.0.1:{self.server_port}"

    def raw(self, path, chunks):
        self.pages[path] = chunks
        return f"http://{self.host}{path}"

    def page(self, path, body=b"", status=200, headers=""):
        return self.raw(path, [f"HTTP/1.0 {status} X\r\n{headers}\r\n".encode(), body])

    def redirect(self, path, location):
        return self.page(path, status=302, headers=f"Location: {location}\r\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        with contextlib.suppress(ConnectionError):
            for chunk in self.server.pages[self.path]:
                self.wfile.write(chunk)


def serving():
    with Site() as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.closing.set()
        site.shutdown()


site = pytest.fixture(serving, name="site")
other_site = pytest.fixture(serving, name="other_site")
