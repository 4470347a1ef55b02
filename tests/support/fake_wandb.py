"""A W&B server on loopback, for the real client, and W&B's own reader for offline runs."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support import EXPLOG, execute

WANDB = Path(EXPLOG[0]).with_name("wandb")


class FakeWandb(ThreadingHTTPServer):
    """Keeps what it is sent. While `deaf` is set, it takes no rows.

    As W&B does, it stores a run's rows by line number, and refuses the id of a `deleted` run.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upserts, self.exit_codes, self.runs, self.deleted = [], [], {}, set()
        self.deaf = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def history(self):
        """Return the rows of the only run."""
        [run] = self.runs
        return self._rows(run)

    def losses(self):
        """Return each run's losses, in the order in which the runs first got rows."""
        return [[row["loss"] for row in self._rows(run) if "loss" in row] for run in self.runs]

    def replaced(self):
        tagged = (each for each in self.upserts if "replaced" in (each.get("tags") or ()))
        return {each.get("name") or each["id"] for each in tagged}

    def handle_error(self, request, client_address):
        """A client that gives up is no fault."""

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            self.upserts.append(variables)
            project = {"name": variables.get("project"), "entity": {"name": "team"}}
            name = variables.get("name") or variables.get("id")
            bucket = {"id": name, "name": name, "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/put"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "RunResumeStatus" in query and variables["name"] in self.runs:
            return {"model": {"bucket": self._resumable(variables["name"])}}
        if "query Run(" in query and (name := variables["name"]) in self.runs:
            run = {"id": name, "name": name, "state": "finished", "tags": [], "config": "{}"}
            texts = {"description": "", "notes": "", "displayName": name, "summaryMetrics": "{}"}
            return {"project": {"run": run | texts | {"group": None, "jobType": None}}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "team"}}
        return {}

    def stream(self, run, body):
        if chunk := (body.get("files") or {}).get("wandb-history.jsonl"):
            self.runs.setdefault(run, {}).update(enumerate(chunk["content"], chunk["offset"]))
        if body.get("complete"):
            self.exit_codes.append(body["exitcode"])

    def _rows(self, run):
        return [json.loads(line) for _, line in sorted(self.runs[run].items())]

    def _resumable(self, name):
        lines = self.runs[name]
        counts = {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
        tails = {"historyTail": json.dumps([lines[max(lines)]]), "eventsTail": "[]"}
        texts = {"config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
        return {"id": name, "name": name, **counts, **tails, **texts}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._body()
        if self.path == "/graphql":
            request = json.loads(body)
            query, variables = request["query"], request.get("variables") or {}
            if "upsertBucket" in query and variables.get("name") in self.server.deleted:
                self.send_error(409)
            else:
                self._reply({"data": self.server.graphql(query, variables)})
        elif self.server.deaf:
            self.send_error(503)
        else:
            self.server.stream(self.path.split("/")[-2], json.loads(body))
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
