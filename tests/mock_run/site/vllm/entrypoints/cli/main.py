"""A server that answers what TRL's client asks first, and has an engine process, as vLLM does."""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import stage


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404 if self.path == stage.told("server-lacks") else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": sys.argv[2]}]}).encode())

    def log_message(self, *_):
        pass


if os.fork() == 0:
    time.sleep(3600)
    os._exit(0)
stage.enter("server")
exec(stage.told("as-the-server-starts") or "")
host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
HTTPServer((host, int(port)), Handler).serve_forever()
