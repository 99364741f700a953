"""A TCP proxy on loopback that adds delay, caps each connection's rate, counts and cuts.

`python -m testkit.proxy PORT DELAY RATE` runs one in its own process, and prints its URL.
"""

import contextlib
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable


class Proxy(socketserver.ThreadingTCPServer):
    """Passes connections on to a port of 127.0.0.1, while its `with` block lasts.

    Args:
        port: Where they go.
        delay: Seconds added to each request.
        rate: Bytes a second that one connection may carry in one direction.

    Attributes:
        url: Where it listens.
        uploaded: Bytes passed to the server.
        downloaded: Bytes passed back.
        should_cut: Asked before bytes are passed on; if true, their connection is closed instead.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int, *, delay: float = 0, rate: float = float("inf")) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self._port = port
        self._delay = delay
        self._rate = rate
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.uploaded = 0
        self.downloaded = 0
        self.should_cut: Callable[[], object] = lambda: False

    def __enter__(self) -> "Proxy":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            answered = threading.Event()
            answered.set()
            back = threading.Thread(
                target=self._pump, args=(server, request, answered, False), daemon=True
            )
            back.start()
            self._pump(request, server, answered, True)
            back.join()

    def _pump(
        self, source: socket.socket, sink: socket.socket, answered: threading.Event, is_up: bool
    ) -> None:
        free_at = 0.0
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(256 << 10)) and not self.should_cut():
                if not is_up:
                    self.downloaded += len(data)
                    answered.set()
                else:
                    self.uploaded += len(data)
                    if answered.is_set():  # So these bytes open a new request.
                        answered.clear()
                        time.sleep(self._delay)
                # A little credit makes up for sleeps that overrun.
                free_at = max(free_at, time.monotonic() - 0.02) + len(data) / self._rate
                time.sleep(max(0, free_at - time.monotonic()))
                sink.sendall(data)
        for end in source, sink:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    with Proxy(int(sys.argv[1]), delay=float(sys.argv[2]), rate=float(sys.argv[3])) as proxy:
        sys.stdout.write(f"{proxy.url}\n")
        threading.Event().wait()
