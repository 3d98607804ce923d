"""The scriptable server on loopback HTTP: Streamable HTTP at /mcp, and HTTP+SSE at /sse."""

import json
import select
import socket
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.server import Request, Server


def hold_a_port():
    """Return a socket that keeps a loopback port from whoever asks the system for a free one.

    It is the end of a connection, because every system then refuses other connections at once, and lets
    a server that names the port listen on it, as after a restart.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        return listener.accept()[0]


class Exchange(BaseHTTPRequestHandler):
    """One HTTP request. `message` is its JSON body, and `fields` its headers in lower case."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def serve(self):
        self.web = self.server.web
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.message = {}
        with suppress(ValueError):
            self.message = json.loads(self.body)
        self.method = self.message.get("method")
        self.fields = {name.lower(): value for name, value in self.headers.items()}
        self.streaming = False
        self._writing = threading.Lock()
        with self.web.changed:
            self.web.exchanges.append(self)
            self.web.changed.notify_all()
        if not self.web.intercept(self):
            self.web.route(self)
        if self.streaming and not self.close_connection:
            self.write(b"")

    do_GET = do_POST = do_DELETE = do_CONNECT = serve  # noqa: N815

    def respond(self, status, body=b"", content_type="application/json", **headers):
        """Send a whole response. It returns True, so that an interceptor can return it."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._begin(status, content_type, {"content_length": len(body), **headers})
        self.wfile.write(body)
        return True

    def result(self, result):
        return {"jsonrpc": "2.0", "id": self.message["id"], "result": result}

    def start_stream(self, **headers):
        self.streaming = True
        self._begin(200, "text/event-stream", {"transfer_encoding": "chunked", **headers})

    def write(self, chunk):
        with self._writing, suppress(OSError, ValueError):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        return True

    def event(self, message):
        return self.write(b"event: message\ndata: %s\n\n" % json.dumps(message).encode())

    def hold(self):
        """Wait until the client, or `drop`, ends the connection."""
        with suppress(OSError, ValueError):
            select.select([self.connection], [], [], 100)
        return self.drop()

    def drop(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        return True

    def _begin(self, status, content_type, headers):
        self.send_response(status)
        for name, value in {"content_type": content_type, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 512

    def finish_request(self, request, client_address):
        # A handler for each request, so that those in `exchanges` keep their own fields.
        self.connections.add(request)
        with (
            request.makefile("rb") as reader,
            request.makefile("wb", buffering=0) as writer,
            suppress(OSError),
        ):
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                exchange = Exchange.__new__(Exchange)
                vars(exchange).update(
                    server=self, connection=request, client_address=client_address, rfile=reader, wfile=writer
                )
                exchange.close_connection = True
                exchange.handle_one_request()
                if exchange.close_connection:
                    break
        self.connections.discard(request)


class WebServer(Server):
    """Set `intercept` to a function of the `Exchange` that returns True where it has answered.

    Args:
        replies: "json" or "sse". Requests that send notifications get a stream either way.
        tls: A server-side `ssl.SSLContext`.
    """

    def __init__(self, era="modern", replies="json", tls=None, port=0, **options):
        super().__init__(era, **options)
        self.replies, self.tls = replies, tls
        self.exchanges = []
        self.sessions = {}
        self.intercept = lambda exchange: False
        self._holder = hold_a_port()  # The port stays ours while the server is stopped.
        self.port = port or self._holder.getsockname()[1]
        self._listener = None
        self.start()

    def start(self):
        """Listen, on the same port as before."""
        self._listener = _Listener(("127.0.0.1", self.port), Exchange)
        self._listener.web, self._listener.connections = self, set()
        if self.tls:
            self._listener.socket = self.tls.wrap_socket(self._listener.socket, server_side=True)
        self.origin = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/mcp"
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()

    def refuse_connections(self):
        self._listener.shutdown()
        self._listener.server_close()

    def stop(self):
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.shutdown()
            listener.server_close()
            for connection in listener.connections.copy():
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        """Stop, and give up the port."""
        self.stop()
        self._holder.close()

    def drop_streams(self):
        for exchange in self.exchanges:
            if getattr(exchange, "is_held", False):
                exchange.drop()

    def route(self, exchange):
        path = exchange.path.partition("?")[0]
        session = exchange.fields.get("mcp-session-id")
        if path == "/sse":
            return self._old_stream(exchange) if exchange.command == "GET" else exchange.respond(405)
        if path == "/messages":
            return self._old_post(exchange)
        if path.rstrip("/") != "/mcp":
            return exchange.respond(404, b"<h1>Not found</h1>", "text/html")
        if self.era == "legacy" and exchange.method != "initialize" and session not in self.sessions:
            error = {"code": -32000, "message": "Session not found" if session else "Missing session ID"}
            return exchange.respond(404 if session else 400, {"jsonrpc": "2.0", "id": None, "error": error})
        if exchange.command == "POST":
            return self._post(exchange)
        if self.era == "modern":
            return exchange.respond(405)
        if exchange.command == "DELETE":
            with self.changed:
                del self.sessions[session]
                self.changed.notify_all()
            return exchange.respond(200)
        with exchange._writing:  # Listening and answering are one step to a test that broadcasts.
            self.listen(id(exchange), exchange.event)
            exchange.start_stream()
        return self._hold(exchange, id(exchange))

    def _post(self, exchange):
        headers, answered = {}, []
        if exchange.method == "initialize" and self.era == "legacy":
            headers["mcp_session_id"] = uuid.uuid4().hex
            self.sessions[headers["mcp_session_id"]] = exchange.fields

        def send(message):
            is_reply = "method" not in message
            answered.append(is_reply)
            if is_reply and self.replies == "json" and not exchange.streaming:
                return exchange.respond(200, message, **headers)
            if not exchange.streaming:
                exchange.start_stream(**headers)
            return exchange.event(message)

        request = Request(exchange.message, send, exchange.fields)
        self.note(request)
        self.handle(request)
        if request.id is None or request.method is None:
            exchange.respond(202)
        elif not any(answered):
            self._hold(exchange, request.id)

    def _hold(self, exchange, key):
        exchange.is_held = True
        exchange.hold()
        with self.changed:
            exchange.is_held = False
            self.listeners.pop(key, None)
            self.changed.notify_all()

    def _old_stream(self, exchange):
        session = uuid.uuid4().hex
        self.sessions[session] = exchange
        exchange.start_stream()
        exchange.write(b"event: endpoint\ndata: /messages?session=%s\n\n" % session.encode())
        self.listen(session, exchange.event)
        self._hold(exchange, session)
        self.sessions.pop(session, None)

    def _old_post(self, exchange):
        stream = self.sessions.get(exchange.path.partition("session=")[2])
        if stream is None:
            return exchange.respond(404)
        request = Request(exchange.message, stream.event, exchange.fields)
        self.note(request)
        threading.Thread(target=self.handle, args=(request,), daemon=True).start()
        return exchange.respond(202)
