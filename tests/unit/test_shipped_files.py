"""Manifests, the chart, workflows and docs, each checked by its own tool or against the code."""

import os
import re
import subprocess
import tomllib
from collections import Counter

import pytest
import yaml

from podthaw.api.node_health import NODE_CONDITIONS
from podthaw.api.stuck import Action, Cause
from podthaw.api.usage import CONDITIONS
from podthaw.explain.finding import CauseWord
from podthaw.explain.kinds import KINDS
from podthaw.remedy.catalog import ACTIONS
from podthaw.remedy.commands import fill
from podthaw_cli.backends.installation import shipped_objects
from scripts import generate, tools
from tests.support.coherence import STEPS
from tests.support.contract import contract
from tests.support.in_process import in_process
from tests.support.kube import INSTALL, TOP


def run(group, program, *arguments):
    result = subprocess.run([tools.ensure(group) / program, *arguments], capture_output=True, text=True, cwd=TOP)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def objects(text):
    return {
        (d["kind"], d["metadata"].get("namespace"), d["metadata"]["name"]): d for d in yaml.safe_load_all(text) if d
    }


@pytest.fixture(params=["helm3", "checks"], ids=["Helm 3", "Helm 4"])
def helm(request):
    command = ("template", "charts/podthaw", "--include-crds", "--kube-version=1.34.0", f"--kubeconfig={os.devnull}")
    return lambda *options: objects(run(request.param, "helm", *command, *options))


def test_generated_files_are_current():
    assert [path for path, text in generate.generated().items() if path.read_text() != text] == [], "run make manifests"


def test_kubectl_kustomize_and_helm_install_the_same(helm):
    plain = objects(INSTALL.read_text())
    assert plain == objects(run("cluster", "kubectl", "kustomize", "manifests/base")) == helm()
    assert plain | objects(run("cluster", "kubectl", "kustomize", "manifests/monitoring")) == helm(
        "--set=monitoring=true"
    )
    assert plain | objects((TOP / "manifests/network-policy.yaml").read_text()) == helm(
        "--set=networkPolicy.enabled=true"
    )
    version = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]["version"]
    assert f"image: localhost/podthaw:{version}\n" in INSTALL.read_text()


def test_helm_values(helm):
    found = helm(
        "--set=image.repository=example.test/p,image.tag=2,imagePullSecrets[0].name=pull,config.remediation.mode=DryRun"
    )
    pod = found["Deployment", "podthaw-system", "podthaw-operator"]["spec"]["template"]["spec"]
    assert (pod["containers"][0]["image"], pod["imagePullSecrets"]) == ("example.test/p:2", [{"name": "pull"}])
    assert found["PodthawConfig", None, "default"]["spec"] == {"remediation": {"mode": "DryRun"}}
    assert {"name": "PODTHAW_DEFAULT_MODE", "value": "DryRun"} in pod["containers"][0]["env"]


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("remediation.mode=DryRun", "remediation"),
        ("config.mode=DryRun", "mode"),
        ("config.remediation.mode=dryrun", "DryRun"),
        ("config.remediation.mode=false", "mode"),  # an Off with no quotes
        ("image=example.test/p:2", "image"),
        ("networkPolicy.enable=true", "enable"),
    ],
)
def test_helm_refuses_a_value_that_it_would_ignore(helm, value, named):
    with pytest.raises(AssertionError, match=f"(?s)specifications of the schema.*{named}"):
        helm(f"--set={value}")


def test_the_command_installs_what_the_manifest_does():
    assert objects(yaml.safe_dump_all(shipped_objects("podthaw-system"))) == objects(INSTALL.read_text())


def test_the_operators_pod_labels_and_any_namespace(helm, tmp_path):
    pod_values = {"tolerations": [{"operator": "Exists"}], "priorityClassName": "high"}
    values = pod_values | {
        "image": {"digest": "sha256:abc"},
        "resources": {"requests": {"cpu": "1"}},
        "nodeSelector": {"pool": "system"},
        "commonLabels": {"team": "sre", "app.kubernetes.io/component": "ignored"},
        "config": {"remediation": {"mode": "Off"}},
        "monitoring": True,
        "monitoringLabels": {"release": "prometheus"},
        "networkPolicy": {"enabled": True, "from": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]},
    }
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    found = helm("--namespace=123", f"--values={tmp_path}/values.yaml")
    template = found["Deployment", "123", "podthaw-operator"]["spec"]["template"]
    pod, container = template["spec"], template["spec"]["containers"][0]
    assert pod_values.items() <= pod.items() and pod["nodeSelector"] == {"kubernetes.io/os": "linux", "pool": "system"}
    assert (container["image"], container["resources"]) == ("localhost/podthaw@sha256:abc", values["resources"])
    assert template["metadata"]["labels"].items() >= {("team", "sre"), ("app.kubernetes.io/component", "operator")}
    ours = {key: document for key, document in found.items() if key[0] != "CustomResourceDefinition"}
    assert all(document["metadata"]["labels"]["team"] == "sre" for document in ours.values())
    assert {
        key[0] for key, d in ours.items() if "release" in d["metadata"]["labels"] and key[2] != "podthaw-scraper"
    } == {
        "PodMonitor",
        "PrometheusRule",
    }
    assert found["NetworkPolicy", "123", "podthaw"]["spec"]["ingress"][0]["from"] == values["networkPolicy"]["from"]
    assert "podthaw-system" not in str(ours) and "Namespace" not in {kind for kind, _, _ in found}


def test_alert_rules():
    assert "SUCCESS" in run("checks", "promtool", "test", "rules", "tests/unit/alerts.test.yaml")


def test_every_condition_has_a_tested_alert_and_a_row_in_the_docs():
    tested, page = (TOP / "tests/unit/alerts.test.yaml").read_text(), (TOP / "docs/conditions.md").read_text()
    assert [kind for kind in CONDITIONS if f"alertname: Pod{kind}\n" not in tested or f"| `{kind}` |" not in page] == []


def test_every_condition_of_a_node_has_a_tested_alert_and_a_row_in_the_docs():
    tested = (TOP / "tests/unit/alerts.test.yaml").read_text()
    table = (TOP / "docs/nodes.md").read_text().split("## The conditions")[1].split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == list(NODE_CONDITIONS)
    assert [kind for kind in NODE_CONDITIONS if f"alertname: Node{kind}\n" not in tested] == []


def test_workflows():
    assert run("checks", "actionlint", *(TOP / ".github/workflows").iterdir(), "docs/examples/kind-ci.yaml") == ""


def test_the_runbook_has_every_cause_and_repeats_no_next_step():
    runbook = " ".join((TOP / "docs/runbook.md").read_text().split())
    assert [cause for cause in Cause if f"## {cause} " not in runbook] == []
    assert [step for step in STEPS if fill(STEPS[step], {}) in runbook] == []


def test_every_cause_of_why_has_one_meaning_and_a_row_in_the_docs():
    page = (TOP / "docs/causes.md").read_text()
    words = [*Cause, *(word for causes in CauseWord.__subclasses__() for word in causes)]
    assert KINDS and [word for word, times in Counter(words).items() if times > 1] == []
    assert [word for word in words if isinstance(word, CauseWord) and f"`{word}`" not in page] == []


def test_the_docs_name_every_setting_flag_and_metric():
    for prefix, *pages in (
        ("crd PodthawConfig.spec.", "configuration"),
        ("flag podthaw ", "cli", "install"),
        ("metric ", "metrics"),
    ):
        text = "".join((TOP / f"docs/{page}.md").read_text() for page in pages)
        names = {
            re.split(r"[. ]", key.removeprefix(prefix))[-1]
            for key in contract()
            if key.startswith(prefix) and "[]" not in key
        }
        assert [name for name in names if name not in text] == []


def test_the_security_page_says_what_each_action_destroys():
    page = (TOP / "docs/security.md").read_text()
    assert [
        name for name, entry in ACTIONS.items() if not re.search(rf"`{name}` .*{re.escape(entry.destroys)}", page)
    ] == []
    assert ACTIONS.keys() == set(Action)


@pytest.mark.parametrize("block", [1, 3])
def test_the_readme_shows_what_its_first_commands_print(monkeypatch, block):
    monkeypatch.chdir(TOP)
    commands, shown = re.findall(r"```(?:sh)?\n(.*?)```", (TOP / "README.md").read_text(), re.DOTALL)[block:][:2]
    asked = re.findall(r"^podthaw (?!live)(.*)", commands, re.MULTILINE)
    printed = "".join(in_process(*command.split()).out for command in asked)
    assert [line for line in shown.splitlines() if line.removesuffix(" …") not in printed] == []


def test_every_link_of_the_manual_leads_to_a_file():
    pages = [TOP / "README.md", *(TOP / "docs").glob("*.md")]
    links = [page.parent / to for page in pages for to in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert len(links) > len(pages) and [link for link in links if not link.exists()] == []
