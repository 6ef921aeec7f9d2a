"""For tests of who may do what."""

from podthaw.kube.client import ApiError


def refused(call):
    """The API server's refusal, or an empty string."""
    try:
        call()
    except ApiError as error:
        return str(error)
    return ""


def can(kube, user, verb, resource, namespace=None):
    """`resource` is written as for kubectl: pods/exec, or podusages.podthaw.dev."""
    resource, _, subresource = resource.partition("/")
    resource, _, group = resource.partition(".")
    asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource, "namespace": namespace}
    review = {"spec": {"user": user, "groups": ["system:authenticated"], "resourceAttributes": asked}}
    return kube.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]
