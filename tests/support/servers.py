"""HTTP servers on loopback, for the tasks that call one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """`respond(path, message)` returns a status, a body and perhaps headers, or None to hang up."""

    request_queue_size = 128

    def __init__(self, respond, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.respond = respond
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, message, self.headers["Authorization"]))
        if (reply := self.server.respond(self.path, message)) is not None:
            status, body, *headers = reply
            self.send_response(status)
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


def hosting(task, faults=()):
    """Serve a task's class by the protocol of `env.name: http`. Each fault is a path, and what gives its answer."""
    episodes = {}
    faults = list(faults)

    def respond(path, message):
        if faults and faults[0][0] == path:
            return faults.pop(0)[1]()
        if path == "/reset":
            env = episodes[message["episode"]] = task()
            observation, info = env.reset(seed=message["seed"], options=message["options"])
            return 200, {"observation": observation, "info": info}
        if message["episode"] not in episodes:
            return 404, b"no such episode"
        if path == "/step":
            keys = "observation", "reward", "terminated", "truncated", "info"
            return 200, dict(zip(keys, episodes[message["episode"]].step(message["action"]), strict=True))
        del episodes[message["episode"]]
        return 200, b""

    return respond
