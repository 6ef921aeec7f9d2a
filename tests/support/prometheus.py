"""A real Prometheus and Alertmanager, and the scrape job of a PodMonitor."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode

from scripts import tools
from tests.support.control_plane import Process, fetch, free_port
from tests.support.fake_node import put
from tests.support.kube import dig, until

_META = "__meta_kubernetes_"


class Prometheus(Process):
    def __init__(self, folder, jobs, **settings):
        self.port = free_port()
        config = {"scrape_configs": [job | {"scrape_interval": "1s"} for job in jobs], **settings}
        put(folder / "prometheus.yaml", json.dumps(config))
        super().__init__(
            folder / "prometheus.log",
            tools.ensure("checks") / "prometheus",
            f"--config.file={folder}/prometheus.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
        )

    def query(self, expression):
        answer = fetch(f"http://127.0.0.1:{self.port}/api/v1/query?{urlencode({'query': expression})}")
        return json.loads(answer)["data"]["result"] if answer else []


class Alertmanager(Process):
    """It has no gossip port, and sends each alert to a webhook on loopback, which appends it to `pages`."""

    def __init__(self, folder):
        self.port, self.pages = free_port(), []
        pages = self.pages

        class Webhook(BaseHTTPRequestHandler):
            def do_POST(self):
                pages.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
                self.send_response(200)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._webhook = HTTPServer(("127.0.0.1", 0), Webhook)
        threading.Thread(target=self._webhook.serve_forever, daemon=True).start()
        config = {
            "route": {"receiver": "pager", "group_by": ["..."], "group_wait": "1s", "group_interval": "1s"},
            "receivers": [
                {"name": "pager", "webhook_configs": [{"url": f"http://127.0.0.1:{self._webhook.server_port}/"}]}
            ],
        }
        put(folder / "alertmanager.yaml", json.dumps(config))
        super().__init__(
            folder / "alertmanager.log",
            *("env", "-C", tools.ensure("alertmanager"), "./prometheus-alertmanager"),
            f"--config.file={folder}/alertmanager.yaml",
            f"--storage.path={folder}/alertmanager",
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--cluster.listen-address=",
        )

    def stop(self):
        super().stop()
        self._webhook.shutdown()
        self._webhook.server_close()


def job_of(monitor, kube):
    """A stand-in for the Prometheus Operator, written from generatePodMonitorConfig in its release 0.93.
    It fails on a field that it does not know."""
    namespace, name, spec = monitor["metadata"]["namespace"], monitor["metadata"]["name"], monitor["spec"]
    [endpoint] = spec["podMetricsEndpoints"]
    assert spec.keys() == {"selector", "podMetricsEndpoints"} and spec["selector"].keys() == {"matchLabels"}
    assert endpoint.keys() == {"port", "interval", "scheme", "tlsConfig", "authorization", "honorLabels", "relabelings"}
    assert endpoint["tlsConfig"].keys() == {"insecureSkipVerify"}
    reference = endpoint["authorization"]["credentials"]
    secret = f"/api/v1/namespaces/{namespace}/secrets/{reference['name']}"
    token = until(lambda: dig(kube.request("GET", secret), f"data.{reference['key']}"))

    rules = [{"action": "drop", "source_labels": [f"{_META}pod_phase"], "regex": "(Failed|Succeeded)"}]
    wanted = {
        f"pod_label_{re.sub(r'[^a-zA-Z0-9_]', '_', key)}": value
        for key, value in spec["selector"]["matchLabels"].items()
    }
    for label, value in (wanted | {"pod_container_port_name": endpoint["port"]}).items():
        rules.append({"action": "keep", "source_labels": [_META + label], "regex": value})
    for label, target in (("namespace", "namespace"), ("pod_container_name", "container"), ("pod_name", "pod")):
        rules.append({"source_labels": [_META + label], "target_label": target})
    rules.append({"target_label": "job", "replacement": f"{namespace}/{name}"})
    rules.append({"target_label": "endpoint", "replacement": endpoint["port"]})
    for rule in endpoint["relabelings"]:
        rules.append({re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in rule.items()})
    return {
        "job_name": f"podMonitor/{namespace}/{name}/0",
        "honor_labels": endpoint["honorLabels"],
        "kubernetes_sd_configs": [{"role": "pod", "namespaces": {"names": [namespace]}}],
        "scheme": endpoint["scheme"],
        "tls_config": {"insecure_skip_verify": endpoint["tlsConfig"]["insecureSkipVerify"]},
        "authorization": {"type": "Bearer", "credentials": base64.b64decode(token).decode()},
        "relabel_configs": rules,
    }
