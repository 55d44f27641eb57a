"""Messages between the processes of one run, over a local socket."""

import _socket
import builtins
import os
import pickle
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_LENGTH = struct.Struct("<Q")
_TOKEN_BYTES = 16
# The C class, taken now: test suites replace `socket.socket` to keep their tests off the network.
_Socket = _socket.socket
# Likewise, to prove that their code pickles nothing.
_dumps = pickle.dumps
_loads = pickle.loads
_import = builtins.__import__
T = TypeVar("T")


def pickling(function: Callable[[Any], T], value: object) -> T:
    """Call one of pickle's functions with Python's own `__import__` in place.

    pickle imports the module of each class, which a test that blocks imports would refuse.
    """
    if (theirs := builtins.__import__) is _import:
        return function(value)
    builtins.__import__ = _import
    try:
        return function(value)
    finally:
        builtins.__import__ = theirs


def dumps(value: object) -> bytes:
    return pickling(_dumps, value)


class Link:
    """One end of a connection between two processes of the run. A message is a length and then a pickle."""

    def __init__(self, connection: _socket.socket) -> None:
        self._connection = connection
        self._sending = threading.RLock()  # A signal handler sends too.
        connection.settimeout(None)
        if connection.family == _socket.AF_INET:
            connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)

    @classmethod
    def connect(cls, address: str, *greeting: object) -> "Link":
        """`address` is a `Listener`'s, whose handler is given the `greeting`."""
        token, _, place = address.partition("@")
        target: tuple[str, int] | str
        if place.isdigit():
            connection = _Socket(_socket.AF_INET)
            target = ("127.0.0.1", int(place))
        else:
            connection = _Socket(_socket.AF_UNIX)
            target = "\0" + place
        link = cls(connection)
        connection.connect(target)
        connection.sendall(bytes.fromhex(token))
        link.send(greeting)
        return link

    @classmethod
    def pair(cls) -> tuple["Link", "Link"]:
        one, other = _socket.socketpair()
        return cls(one), cls(other)

    def send(self, message: object) -> None:
        data = dumps(message)
        with self._sending:
            self._connection.sendall(_LENGTH.pack(len(data)) + data)

    def offer(self, message: object) -> None:
        """Send to a peer that may have died, which its reader finds out for itself."""
        try:  # noqa: SIM105
            self.send(message)
        except OSError:
            pass

    def receive(self) -> Any:
        """Raises EOFError once the peer has gone."""
        (length,) = _LENGTH.unpack(self.read(_LENGTH.size))
        return pickling(_loads, self.read(length))

    def read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            try:
                chunk = self._connection.recv(min(count - len(data), 1 << 20))
            except OSError:
                raise EOFError from None
            if not chunk:
                raise EOFError
            data += chunk
        return bytes(data)

    def each(self, handle: Callable[[Any], object]) -> None:
        """Handle messages until the peer has gone."""
        while True:
            try:
                message = self.receive()
            except EOFError:
                return
            handle(message)

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def leave_open(self) -> None:
        """Until the process ends, with no warning. A test may have closed the descriptor, and reused it."""
        self._connection.detach()


class Listener:
    """Admits only processes that were told `address`. Its secret is checked before any unpickling."""

    def __init__(self, portable: bool = False) -> None:
        self._token = os.urandom(_TOKEN_BYTES)
        if sys.platform == "linux" and not portable:
            # An abstract name has no length limit to meet in a deep TMPDIR, and leaves no file.
            place = "gpuflaky-" + os.urandom(8).hex()
            self._socket = _Socket(_socket.AF_UNIX)
            self._socket.bind("\0" + place)
        else:
            self._socket = _Socket(_socket.AF_INET)
            self._socket.bind(("127.0.0.1", 0))
            place = str(self._socket.getsockname()[1])
        self._socket.settimeout(None)
        self._socket.listen()
        self.address = f"{self._token.hex()}@{place}"

    def serve(self, handle: Callable[..., object]) -> None:
        """Call `handle(link, *greeting)` on a new thread for each process that connects."""
        in_background(self._accept, handle)

    def _accept(self, handle: Callable[..., object]) -> None:
        while True:
            try:
                descriptor, _ = self._socket._accept()  # type: ignore[attr-defined]
            except OSError:
                return
            in_background(self._admit, Link(_Socket(fileno=descriptor)), handle)

    def _admit(self, link: Link, handle: Callable[..., object]) -> None:
        if (greeting := self._greeting(link)) is not None:
            handle(link, *greeting)

    def accept_one(self, timeout_seconds: float) -> Link | None:
        """The next process that connects, on the calling thread."""
        import select

        if not select.select([self._socket], [], [], timeout_seconds)[0]:
            return None
        descriptor, _ = self._socket._accept()  # type: ignore[attr-defined]
        link = Link(_Socket(fileno=descriptor))
        if self._greeting(link) is None:
            return None
        return link

    def _greeting(self, link: Link) -> tuple[Any, ...] | None:
        try:
            if link.read(_TOKEN_BYTES) == self._token:
                return tuple(link.receive())
        except EOFError:
            pass
        link.close()
        return None

    def close(self) -> None:
        self._socket.close()


def in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
