"""`podthaw k9s`: prints the plugin file for k9s, and answers the keys that the file binds."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import click
import yaml

from podthaw.errors import UnusableInput, first_line
from podthaw.kube.kubeconfig import kubeconfig_paths, load_context
from podthaw_cli.render.output import notify, say
from podthaw_cli.subjects import SHORT_NAMES, known_kind

_COMMANDS = ("why", "history", "inspect")
_PROGRAM = "kubectl-podthaw"  # the name that every way to install provides, krew too
_NO_GROUPS = "n/a"
_NO_NAMESPACE = ("", "-")


class Selection(NamedTuple):
    """What k9s says of the selected row and of its own connection. It leaves a $VARIABLE that the view lacks as it is."""

    resource: str
    group: str
    namespace: str
    name: str
    pod: str
    kubeconfig: str
    context: str
    cluster: str
    user: str
    groups: str


def print_plugin() -> None:
    click.echo(resources.files("podthaw_cli").joinpath("k9s.yaml").read_text(), nl=False)


def _subject(row: Selection) -> list[str]:
    resource, namespace, name = f"{row.resource}.{row.group}".rstrip("."), row.namespace, row.name
    if not row.pod.startswith("$"):  # a container stands for its pod
        resource, name = "pods", row.pod
    elif row.resource == "workloads" and name.count("|") == 2:  # deployments|shop|web
        resource, namespace, name = name.split("|")
    elif row.resource.startswith("$"):
        raise UnusableInput("this view does not say what kind of object is selected: press the key in a list of them")
    # Views are matched by name alone, so Knative's services get the keys too.
    if (kind := known_kind(resource.removesuffix(".apiregistration.k8s.io"))) is None:
        raise UnusableInput(f"podthaw does not know the kind {resource}")
    if kind == "Namespace":
        return ["--all-namespaces"] if name == "all" else [f"ns/{name}"]  # k9s adds the row `all`
    subject = f"{SHORT_NAMES[kind] if kind.startswith('Persistent') else kind.lower()}/{name}"
    return [subject] if namespace in _NO_NAMESPACE else [subject, f"--namespace={namespace}"]


def _connection(row: Selection) -> list[str]:
    try:
        context = load_context(kubeconfig_paths(row.kubeconfig or None), row.context)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UnusableInput(f"cannot read the kubeconfig of k9s: {first_line(error)}") from error
    if row.cluster != context.cluster_name:
        raise UnusableInput(
            f"k9s shows the cluster {row.cluster}, but its context {row.context} is for {context.cluster_name}: "
            "start k9s with --context in place of --cluster"
        )
    options = [f"--context={row.context}"]
    if row.kubeconfig != os.environ.get("KUBECONFIG", ""):
        options.append(f"--kubeconfig={row.kubeconfig}")
    groups = [] if row.groups == _NO_GROUPS else row.groups.split(",")
    # Without --as, k9s gives the name of the kubeconfig's entry as the user.
    if groups or row.user != context.user_name:
        options += [f"--as={row.user}", *(f"--as-group={group}" for group in groups)]
    return options


def command_line(words: Sequence[str]) -> list[str]:
    """podthaw's arguments for a key's: the command, and then FIELD=VALUE for each field of a Selection."""
    command, *pairs = words
    values = {field: value for field, _, value in (pair.partition("=") for pair in pairs)}
    if command not in _COMMANDS or values.keys() != set(Selection._fields):
        raise UnusableInput("only k9s gives this command arguments. Renew its plugin file: see podthaw k9s --help")
    row = Selection(**values)
    return [command, *_subject(row), *_connection(row)]


def answer_key(words: Sequence[str]) -> None:
    """k9s wipes the screen when this ends, and covers it with a dialog if this fails. So it waits, and never fails."""
    click.clear()
    try:
        arguments = command_line(words)
        say(f"$ kubectl podthaw {shlex.join(arguments)}")
        say()
        subprocess.run([_PROGRAM, *arguments], check=False)
    except UnusableInput as error:
        if not os.isatty(0):
            raise
        notify(f"podthaw: {error}")
    click.pause("\nPress any key to go back to k9s.")
