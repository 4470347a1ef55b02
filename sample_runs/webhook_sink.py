"""An example sink that posts alerts to a chat, such as Slack or Mattermost.

WEBHOOK_URL=https://... explog run train.py --sink webhook_sink.py:Webhook
"""

import json
import os
import urllib.request

import explog


class Webhook(explog.ExternalLogger):
    """Posts a line when something goes wrong in a run, and when it fails.

    Args:
        variable: The environment variable with the URL, which is a secret and so is no option.
    """

    def __init__(self, variable: str = "WEBHOOK_URL"):
        self.url = os.environ[variable]

    @property
    def destination(self):
        return self.url

    def set_runtime_args(self, runtime_args):
        self.run = runtime_args["experiment_id"]

    def log(self, log_dict):
        """Rows are of no interest here."""

    def alert(self, finding):
        self.post(f"{finding['message']} {finding['evidence']}")

    def set_status(self, status, exit_code):
        if status != "finished":
            self.post(f"The run has ended: {status}.")

    def post(self, text):
        body = json.dumps({"text": f"{self.run}: {text}"}).encode()
        request = urllib.request.Request(self.url, body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=10).close()
