"""Node selectors and required node affinity, as the kubelet judges them when it admits a pod."""

import pytest

from podthaw_sidecar.actions.check import matches_node

NODE = {"metadata": {"name": "node1", "labels": {"zone": "a", "cores": "8"}}}


def requiring(*terms):
    required = {"nodeSelectorTerms": list(terms)}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}


def term(key, operator, *values, on="matchExpressions"):
    return {on: [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, True),
        ({"nodeSelector": {"zone": "a"}}, True),
        ({"nodeSelector": {"zone": "a", "gpu": ""}}, False),
        ({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}}, True),
        (requiring(term("zone", "In", "b")), False),
        (requiring(term("zone", "In", "b"), term("zone", "Exists")), True),
        (requiring(term("gpu", "NotIn", "x")), True),
        (requiring(term("zone", "NotIn", "a")), False),
        (requiring(term("zone", "DoesNotExist")), False),
        (requiring(term("cores", "Gt", "7")), True),
        (requiring(term("cores", "Gt", "8")), False),
        (requiring(term("cores", "Lt", "10")), True),
        (requiring(term("zone", "Lt", "10")), False),
        (requiring({}), False),
        (requiring(term("metadata.name", "In", "node1", on="matchFields")), True),
        (requiring(term("zone", "Exists") | term("metadata.name", "In", "node2", on="matchFields")), False),
        (requiring(term("zone", "Exists")) | {"nodeSelector": {"zone": "b"}}, False),
    ],
)
def test_a_pod_fits_its_node(spec, expected):
    assert matches_node(spec, NODE) is expected
