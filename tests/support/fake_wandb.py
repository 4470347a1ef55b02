"""A W&B server on loopback, for the real client, and W&B's own reader for offline runs."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support import EXPLOG, execute

WANDB = Path(EXPLOG[0]).with_name("wandb")


class FakeWandb(ThreadingHTTPServer):
    """Keeps what it is sent. While `deaf` is set, it takes no rows."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upserts, self.exit_codes, self.lines = [], [], {}
        self.deaf = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def history(self):
        return [json.loads(line) for _, line in sorted(self.lines.items())]

    def handle_error(self, request, client_address):
        """A client that gives up is no fault."""

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            self.upserts.append(variables)
            project = {"name": variables.get("project"), "entity": {"name": "team"}}
            bucket = {"id": "1", "name": variables.get("name"), "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/put"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "RunResumeStatus" in query and self.lines:
            return {"model": {"bucket": self._resumable(variables["name"])}}
        return {}

    def stream(self, body):
        chunk = (body.get("files") or {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
        self.lines.update(enumerate(chunk["content"], chunk["offset"]))
        if body.get("complete"):
            self.exit_codes.append(body["exitcode"])

    def _resumable(self, name):
        counts = {"historyLineCount": len(self.lines), "eventsLineCount": 0, "logLineCount": 0}
        tails = {"historyTail": json.dumps([self.lines[max(self.lines)]]), "eventsTail": "[]"}
        texts = {"config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
        return {"id": "1", "name": name, **counts, **tails, **texts}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._body()
        if self.path == "/graphql":
            request = json.loads(body)
            self._reply({"data": self.server.graphql(request["query"], request.get("variables"))})
        elif self.server.deaf:
            self.send_error(503)
        else:
            self.server.stream(json.loads(body))
            self._reply({})

    def do_PUT(self):
        self._body()
        self._reply({})

    def log_message(self, *arguments):
        pass

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _reply(self, answer):
        data = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def offline_runs(pattern="*"):
    return sorted(Path("wandb").glob(f"offline-run-{pattern}"))


def offline_records(folder, kind):
    lines = execute(WANDB, "leet", "inspect", "--json", folder).stdout.splitlines()
    return [record[kind] for record in map(json.loads, lines) if record["type"] == kind]


def offline_history(folder):
    return [record["item"] for record in offline_records(folder, "history")]


def offline_summary(folder):
    return json.loads(execute(WANDB, "leet", "inspect", "--json", "--summary", folder).stdout)
