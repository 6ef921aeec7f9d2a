"""Manifests, the chart, workflows and docs, each checked by its own tool or against the code."""

import re
import subprocess
import tomllib

import yaml

from podthaw.api.stuck import Action, Cause
from podthaw.rules.actions.table import ACTIONS
from podthaw.rules.stuck.steps import STEPS, render
from scripts import generate, tools
from tests.support.contract import contract
from tests.support.kube import INSTALL, TOP


def run(group, program, *arguments):
    result = subprocess.run([tools.ensure(group) / program, *arguments], capture_output=True, text=True, cwd=TOP)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def objects(text):
    return {
        (d["kind"], d["metadata"].get("namespace"), d["metadata"]["name"]): d for d in yaml.safe_load_all(text) if d
    }


def helm(*options):
    return objects(
        run("checks", "helm", "template", "charts/podthaw", "--include-crds", "--kube-version=1.34.0", *options)
    )


def test_generated_files_are_current():
    assert [path for path, text in generate.generated().items() if path.read_text() != text] == [], "run make manifests"


def test_kubectl_kustomize_and_helm_install_the_same():
    plain = objects(INSTALL.read_text())
    assert plain == objects(run("cluster", "kubectl", "kustomize", "manifests/base")) == helm()
    assert plain | objects(run("cluster", "kubectl", "kustomize", "manifests/monitoring")) == helm(
        "--set=monitoring=true"
    )
    version = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]["version"]
    assert f"image: localhost/podthaw:{version}\n" in INSTALL.read_text()


def test_helm_values():
    found = helm(
        "--set=image.repository=example.test/p,image.tag=2,imagePullSecrets[0].name=pull,config.remediation.mode=DryRun"
    )
    pod = found["Deployment", "podthaw-system", "podthaw-operator"]["spec"]["template"]["spec"]
    assert (pod["containers"][0]["image"], pod["imagePullSecrets"]) == ("example.test/p:2", [{"name": "pull"}])
    assert found["PodthawConfig", None, "default"]["spec"] == {"remediation": {"mode": "DryRun"}}


def test_alert_rules():
    assert "SUCCESS" in run("checks", "promtool", "test", "rules", "tests/unit/alerts.test.yaml")


def test_workflows():
    assert run("checks", "actionlint", *(TOP / ".github/workflows").iterdir(), "docs/examples/kind-ci.yaml") == ""


def test_the_runbook_has_every_cause_and_every_next_step():
    runbook = " ".join((TOP / "docs/runbook.md").read_text().split())
    assert [cause for cause in Cause if f"## {cause} " not in runbook] == []
    assert [step for step in STEPS if render(step, {}) not in runbook] == []


def test_the_docs_name_every_setting_flag_and_metric():
    for prefix, page in (
        ("crd PodthawConfig.spec.", "configuration"),
        ("flag podthaw ", "cli"),
        ("metric ", "metrics"),
    ):
        text = (TOP / f"docs/{page}.md").read_text()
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
