"""A real nginx in front of a relay or a console, with the configuration from the manual."""

import http.client
import os
import re
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

from bench.postgres import find_free_port
from support.peers import HttpResponse
from support.polling import wait_until
from support.requirements import require_dependency

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "operating.md"
TEMP_PATH_KINDS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class NginxProxy:
    def __init__(self, port, certificate_path):
        self.certificate_path = certificate_path
        self.url = f"https://127.0.0.1:{port}"
        self._port = port
        self._ssl_context = ssl.create_default_context(cafile=certificate_path)

    def send_request(self, source_host, path, body=None, headers=()):
        """Send a request from the loopback address `source_host`."""
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self._port, source_address=(source_host, 0), context=self._ssl_context
        )
        connection.request("POST" if body else "GET", path, body, dict(headers))
        return HttpResponse(connection.getresponse())


def start_nginx(relay, directory, cleanup, metrics_location="location /metrics"):
    server_block = read_server_block(MANUAL_PATH).replace("8787", str(relay.port))
    server_block = server_block.replace("location /metrics", metrics_location)
    return run_server_block(server_block, find_free_port(), directory, cleanup)


def run_server_block(server_block, port, directory, cleanup):
    """Run nginx on the loopback `port`, with a new certificate for the block's `server_name`."""
    nginx_path = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    require_dependency(nginx_path and shutil.which("openssl") and sys.platform == "linux", "nginx")
    certificate_path = directory / "server.pem"
    _create_certificate(certificate_path, re.search(r"server_name (\S+);", server_block)[1])

    server_block = server_block.replace("listen 443", f"listen 127.0.0.1:{port}")
    server_block = re.sub(r"/etc/ssl/\S+(?=;)", str(certificate_path), server_block)
    temp_paths = "".join(f"{kind}_temp_path {directory};" for kind in TEMP_PATH_KINDS)
    config_path = directory / "nginx.conf"
    config_path.write_text(
        f"daemon off; master_process off; pid {directory}/pid; events {{}} "
        f"http {{ access_log off; {temp_paths} {server_block} }}"
    )

    command = [nginx_path, "-e", "stderr", "-c", config_path]
    process = cleanup.enter_context(subprocess.Popen(command))
    cleanup.callback(process.terminate)
    wait_until((directory / "pid").exists)
    return NginxProxy(port, certificate_path)


def _create_certificate(path, host_name):
    """Write a self-signed certificate for `host_name` and 127.0.0.1, and its key, to `path`."""
    # Chromium does not accept Ed25519 certificates.
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-subj", f"/CN={host_name}", "-keyout", path, "-out", path]
    command += ["-addext", f"subjectAltName=IP:127.0.0.1,DNS:{host_name}"]
    subprocess.run(command, check=True, capture_output=True)


def read_server_block(page_path):
    return re.search(r"```nginx\n(.*?)```", page_path.read_text(), re.DOTALL)[1]
