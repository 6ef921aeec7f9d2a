"""Saved objects, as the chain's rules ask for them. What was not saved may exist all the same."""

from collections.abc import Sequence

from podthaw.api.kinds import Kind
from podthaw.api.objects import ApiObject
from podthaw.api.pods import Pod
from podthaw.rules.chain.objects import Unreadable, is_plugin


class SavedObjects:
    def __init__(self, objects: Sequence[ApiObject], pods: Sequence[Pod] | None) -> None:
        self._objects = {(found.kind, found.metadata.namespace, found.metadata.name): found for found in objects}
        self._pods, self._plugins = pods, [pod for pod in pods or () if is_plugin(pod)]

    def get(self, kind: Kind, name: str, namespace: str | None = None) -> ApiObject:
        """With no namespace given, the one object of that name in any."""
        if found := self._objects.get((kind.name, namespace, name)):
            return found
        anywhere = self._objects.items() if kind.namespaced and namespace is None else ()
        named = [saved for (its_kind, _, its_name), saved in anywhere if (its_kind, its_name) == (kind.name, name)]
        if len(named) != 1:
            raise Unreadable(f"the {kind.name} {name}: several namespaces have one, so give -n" if named else "")
        return named[0]

    def pods_in(self, namespace: str) -> list[Pod]:
        if self._pods is None:
            raise Unreadable("the pods, which were not saved")
        return [pod for pod in self._pods if pod.metadata.namespace == namespace]

    def plugins_on(self, node: str) -> list[Pod]:
        return [pod for pod in self._plugins if pod.spec.node_name == node]

    def remaining(self, resource: str, group: str, namespace: str) -> list[ApiObject]:
        # There is no discovery to ask, and a plural keeps all of its kind but perhaps the last letter.
        found = [
            saved
            for (kind, its_namespace, _), saved in self._objects.items()
            if its_namespace == namespace
            and saved.api_version.rpartition("/")[0] == group
            and resource.startswith(kind.lower()[:-1])
            and len(resource) - len(kind) <= 2
        ]
        if not found:
            raise Unreadable
        return found
