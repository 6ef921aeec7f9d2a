"""What a key of the k9s plugin runs. tests/cluster/test_k9s.py presses the keys in k9s itself."""

import json
import re

import pytest
import yaml

from podthaw.errors import UnusableInput
from podthaw_cli.commands.k9s import command_line
from tests.support.in_process import in_process

PLUGINS = yaml.safe_load(in_process("k9s").out)["plugins"]


@pytest.fixture
def press(tmp_path, monkeypatch):
    config = {
        "clusters": [{"name": "prod", "cluster": {"server": "https://127.0.0.1:1"}}],
        "contexts": [{"name": "work", "context": {"cluster": "prod", "user": "me"}}],
    }
    (kubeconfig := tmp_path / "config").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    view = {"RESOURCE_NAME": "pods", "RESOURCE_GROUP": "", "NAMESPACE": "shop", "NAME": "web", "GROUPS": "n/a"}
    view |= {"KUBECONFIG": str(kubeconfig), "CONTEXT": "work", "CLUSTER": "prod", "USER": "me"}

    def press(command="why", **changes):
        """As k9s does, it leaves a variable with no value as it is."""
        values = view | changes
        _, *words = PLUGINS[f"podthaw-{command}"]["args"]
        return command_line(
            [re.sub(r"\$(\w+)", lambda m: m[0] if values.get(m[1]) is None else values[m[1]], word) for word in words]
        )

    return press


@pytest.mark.parametrize(
    ("view", "subject"),
    [
        ({}, ["pod/web", "--namespace=shop"]),
        ({"RESOURCE_NAME": None, "RESOURCE_GROUP": None, "POD": "db-0"}, ["pod/db-0", "--namespace=shop"]),
        ({"RESOURCE_NAME": "jobs", "RESOURCE_GROUP": "batch"}, ["job/web", "--namespace=shop"]),
        ({"RESOURCE_NAME": "workloads", "NAMESPACE": "v1", "NAME": "services|a|b"}, ["service/b", "--namespace=a"]),
        ({"RESOURCE_NAME": "persistentvolumes", "NAMESPACE": ""}, ["pv/web"]),
        ({"RESOURCE_NAME": "nodes", "NAMESPACE": "-"}, ["node/web"]),
        ({"RESOURCE_NAME": "namespaces", "NAMESPACE": "-", "NAME": "all"}, ["--all-namespaces"]),
    ],
)
def test_the_selected_row_is_the_subject(press, view, subject):
    assert press(**view) == ["why", *subject, "--context=work"]


@pytest.mark.parametrize(
    ("view", "options"),
    [
        ({"USER": "--on call=1"}, ["--as=--on call=1"]),
        ({"GROUPS": "a,b"}, ["--as=me", "--as-group=a", "--as-group=b"]),
    ],
)
def test_impersonation_is_passed_on(press, view, options):
    assert press("history", **view)[4:] == options


@pytest.mark.parametrize(
    ("view", "words"),
    [
        ({"RESOURCE_NAME": "services", "RESOURCE_GROUP": "serving.knative.dev"}, "services.serving.knative.dev"),
        ({"RESOURCE_NAME": None, "RESOURCE_GROUP": None}, "what kind of object"),
        ({"CLUSTER": "staging"}, "in place of --cluster"),
        ({"CONTEXT": "gone"}, "no context gone"),
    ],
)
def test_it_never_answers_about_another_object_or_cluster(press, view, words):
    with pytest.raises(UnusableInput, match=words):
        press(**view)


@pytest.mark.parametrize("words", [["release", "name=db-0"], ["why"], ["why", "more=1"]])
def test_other_arguments_are_refused(words):
    with pytest.raises(UnusableInput, match="plugin file"):
        command_line(words)
