"""The API client that the tools get. It sends no write that changes anything, whatever the user's rights allow."""

from podthaw.api.kinds import HISTORY_REQUEST, POD
from podthaw.api.record import Json
from podthaw.errors import UnusableInput
from podthaw.kube.client import Client, resource_of


def is_harmless(method: str, path: str, body: object, query: Json) -> bool:
    """True for a read, a question to the nodes and its removal, and the dry run of a stuck pod's deletion."""
    resource = resource_of(path)[0]
    fields = body if isinstance(body, dict) else {}
    if method == "POST" and resource == HISTORY_REQUEST.plural:
        spec = fields.get("spec")
        return isinstance(spec, dict) and "capture" not in spec
    if method == "DELETE" and resource == POD.plural:
        return fields.get("dryRun") == ["All"]  # a delete that has a body ignores the query
    if method == "PATCH" and resource == POD.plural:
        return query.get("dryRun") == "All"
    return method == "GET" or (method == "DELETE" and resource == HISTORY_REQUEST.plural)


class ReadOnlyClient(Client):
    def slow_request(
        self, method: str, path: str, body: object, content_type: str, seconds: float, **query: object
    ) -> Json:
        """Every write of a Client passes through here."""
        if not is_harmless(method, path, body, query):
            raise UnusableInput(f"podthaw mcp only reads, and does not send {method} {path}")
        return super().slow_request(method, path, body, content_type, seconds, **query)
