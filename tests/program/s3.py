"""A small S3 server with TLS, which checks signatures as Amazon describes them and can misbehave."""

import hashlib
import hmac
import re
import select
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY, SECRET, TOKEN = "AKIDLOCKSTEPTEST", "secret/+:of the test", "token-of-the-test"


def certificate_in(folder):
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
        ]
        + ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        + ["-keyout", folder / "tls.key", "-out", folder / "tls.crt"],
        check=True,
        capture_output=True,
    )
    return folder / "tls.crt", folder / "tls.key"


class Server(ThreadingHTTPServer):
    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.requests = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Sites are killed in the middle of their requests."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


class S3Handler(Handler):
    def is_signed(self):
        found = re.fullmatch(
            rf"AWS4-HMAC-SHA256 Credential={KEY}/(\S+), SignedHeaders=(\S+), Signature=(\w+)",
            self.headers.get("Authorization", ""),
        )
        if not found or self.headers["x-amz-security-token"] != TOKEN:
            return False
        scope, names, signature = found.groups()
        needed = {name.lower() for name in self.headers if name.lower().startswith("x-amz")}
        lines = "".join(f"{name}:{self.headers[name]}\n" for name in names.split(";"))
        request = [self.command, self.path, "", lines, names, self.headers["x-amz-content-sha256"]]
        digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
        key = f"AWS4{SECRET}".encode()
        text = f"AWS4-HMAC-SHA256\n{self.headers['x-amz-date']}\n{scope}\n{digest}"
        for part in [*scope.split("/"), text]:
            key = hmac.digest(key, part.encode(), "sha256")
        return key.hex() == signature and needed <= set(names.split(";")) and "/eu-test/" in scope

    def outcome(self, body):
        s3 = self.server
        if not self.is_signed():
            return 403, "SignatureDoesNotMatch"
        if not self.path.startswith("/runs/"):
            return 404, "NoSuchBucket"
        if self.command == "GET":
            return (
                (200, s3.objects[self.path]) if self.path in s3.objects else (403, "AccessDenied")
            )
        if s3.heeds_condition and self.headers["If-None-Match"] == "*" and self.path in s3.objects:
            return 412, "PreconditionFailed"
        s3.objects[self.path] = body
        return 200, b""

    def do_PUT(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        s3 = self.server
        with s3.lock:
            s3.requests += 1
            fault = s3.fault(s3.requests) if len(body) == length else "down"
            status, answer = (503, "SlowDown") if fault in ("down", "busy") else self.outcome(body)
        if fault in ("down", "lost reply"):
            self.close_connection = True
            return
        if status != 200:
            answer = f"<Error><Code>{answer}</Code><AWSAccessKeyId>{KEY}</AWSAccessKeyId>".encode()
        self.send_response(status)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT


class S3(Server):
    """It has the bucket "runs", and its key may not list that."""

    def __init__(self, folder):
        super().__init__(S3Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate_in(folder))
        self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.objects = {}
        self.lock = threading.Lock()
        self.heeds_condition = True
        self.fault = lambda request: None
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": TOKEN,
            "AWS_REGION": "eu-test",
            "AWS_ENDPOINT_URL_S3": f"https://127.0.0.1:{self.server_port}",
            "AWS_CA_BUNDLE": str(folder / "tls.crt"),
            "no_proxy": "*",
        }


class ProxyHandler(Handler):
    def do_CONNECT(self):
        self.server.requests += 1
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
        self.close_connection = True
