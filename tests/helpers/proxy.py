"""A proxy on the loopback, between clients and the tests' S3 server, that counts and misbehaves."""

import http.client
import os
import socket
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from tests.helpers import buckets


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        size = int(self.headers.get("Content-Length", 0))
        self.body, proxy = self.rfile.read(size), self.server
        if len(self.body) < size:
            self.hang_up()
            return
        self.forward = self._forwarder()
        with proxy.mutex:
            self.number = len(proxy.seen)
            proxy.seen.append((self.command, self.path, size))
        proxy.rule(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _forwarder(self):
        """It may be called late, when this connection has gone on to another request."""
        method, path, body, headers = self.command, self.path, self.body, self.headers
        del headers["Expect"]

        def forward():
            with closing(http.client.HTTPConnection("127.0.0.1", buckets.port())) as server:
                server.request(method, path, body, dict(headers))
                reply = server.getresponse()
                return reply.status, reply.getheaders(), reply.read()

        return forward

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def refuse(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>Made up.</Message></Error>".encode()
        self.answer(status, [("Content-Length", len(body))], body * (self.command != "HEAD"))

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # a forked child may have it open too

    def log_message(self, *arguments):
        pass


def pass_on(request):
    request.answer(*request.forward())


def pass_on_without(request, names):
    """Take those headers out, and sign the request anew."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    left_out = {*names, "authorization", "expect", "host", "x-amz-date"}
    headers = {k: v for k, v in request.headers.items() if k.lower() not in left_out}
    signed = AWSRequest(request.command, buckets.endpoint() + request.path, headers, request.body)
    S3SigV4Auth(Credentials(buckets.KEY, buckets.SECRET), "s3", "us-east-1").add_auth(signed)
    request.headers = signed.headers
    request.answer(*request._forwarder()())


def drop(request):
    request.hang_up()


def lose_reply(request):
    request.forward()
    request.hang_up()


def cut_reply(request):
    status, headers, body = request.forward()
    request.answer(status, headers, body[: len(body) // 2])
    request.hang_up()


def delay(request):
    """It arrives long after its sender gave up: at `Proxy.deliver_delayed`."""
    request.server.delayed.append(request.forward)
    request.hang_up()


def do_and_answer_500(request):
    request.forward()
    request.refuse(500, "InternalError")


def answer_503(request):
    request.refuse(503, "SlowDown")


def answer_409(request):
    request.refuse(409, "ConditionalRequestConflict")


FAULTS = [drop, lose_reply, cut_reply, delay, do_and_answer_500, answer_503, answer_409]


class Proxy(ThreadingHTTPServer):
    """`rule` handles each request. `seen` has the method, path and size of each."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.rule, self.seen, self.delayed, self.mutex = pass_on, [], [], threading.Lock()
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, client_address):
        pass  # its client was killed

    def deliver_delayed(self):
        while self.delayed:
            self.delayed.pop(0)()

    def in_use(self):
        """A store opened in this block goes through the proxy, as another process would."""
        return mock.patch.dict(os.environ, AWS_ENDPOINT_URL=self.endpoint)


@contextmanager
def running():
    buckets.server()
    with Proxy() as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def bypassed():
    return mock.patch.dict(os.environ, AWS_ENDPOINT_URL=buckets.endpoint())
