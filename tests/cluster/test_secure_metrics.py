"""Who may read /metrics, by the word of a real API server."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from podthaw.kube import access
from podthaw.kube.access import ALLOW_SECONDS, DENY_SECONDS, OUTAGE_SECONDS, TOKEN_SECONDS, MetricsAccess
from podthaw.kube.client import Client
from tests.support.kube import until
from tests.support.metrics import account_token, ask
from tests.support.world import QUICK

SCRAPER, STRANGER = "192.0.2.1", "192.0.2.66"  # only names: nothing is sent to them


def test_both_ports_tell_a_caller_without_rights_nothing_but_health(world, plane, kube):
    operator, node = world.start_operator().ready(), world.node()
    node.run("payroll")
    until(lambda: "payroll" in (node.sidecar.get("/metrics") or ""))
    tenant = account_token(kube, "tenant", "view", world.namespace)
    for_the_api = account_token(kube, "prometheus", "podthaw-metrics", world.namespace)
    for_another = account_token(kube, "prometheus", namespace=world.namespace, audiences=["vault"])
    for program in (operator, node.sidecar):
        port = program.port
        refused = [
            ask(port, tls=False),
            ask(port, tls=False, token=plane.scraper_token),
            ask(port),
            ask(port, token="made-up"),
            ask(port, token=for_another),
            ask(port, token=tenant),
            ask(port, "/usage", tls=False),
            ask(port, "/usage", token=plane.admin_token),
        ]
        assert [answer.status for answer in refused] == [400, 400, 401, 401, 401, 403, 404, 404]
        assert all(len(answer.text.splitlines()) == 1 and "payroll" not in answer.text for answer in refused)
        for token in (plane.scraper_token, for_the_api, plane.admin_token):
            assert "podthaw_process_cpu_seconds_total" in ask(port, token=token).text
        for path in ("/healthz", "/readyz"):
            assert ask(port, path) == ask(port, path, tls=False) == (200, "ok\n")
        log = program.log.read_text()
        assert f"Refused /metrics to system:serviceaccount:{world.namespace}:tenant" in log and tenant not in log

    for unauthenticated, statuses in ((True, {200}), (False, {400, 401})):
        kube.configure(intervals=QUICK, metrics={"unauthenticated": unauthenticated})
        until(
            lambda: {ask(p.port, tls=tls).status for p in (operator, node.sidecar) for tls in (False, True)} == statuses  # noqa: B023
        )


def test_the_ports_are_closed_until_the_settings_are_known(world, kube):
    kube.configure(metrics={"unauthenticated": True})
    (proxy := world.proxy()).fail("down")
    for program in (world.start_operator(server=proxy.url), world.node(server=proxy.url).sidecar):
        until(lambda: program.get("/healthz"))  # noqa: B023
        assert ask(program.port, tls=False).status == 400
        assert ask(program.port, token=program.token).status == 503


class Gate:
    """The sidecar's check, with a clock that is turned by hand, and the reviews that reach the API server."""

    def __init__(self, world):
        plane, self.now, self.proxy, self.writes = world.plane, 0, world.proxy(), []
        self.client = Client("tests", str(plane.kubeconfig(plane.token("podthaw-sidecar"), self.proxy.url)))
        self.client.on_write = self.writes.append
        self.access = MetricsAccess(self.client, lambda: False, lambda: self.now)

    def check(self, token, address=SCRAPER):
        return self.access.check(token, address)

    def reviews(self):
        paths = [path for _, _, path, _ in self.proxy.requests]
        return [sum(kind in path for path in paths) for kind in ("tokenreviews", "subjectaccessreviews")]


@pytest.fixture
def gate(world):
    return Gate(world)


def test_reviews_are_cached_and_take_nothing_from_the_write_budget(gate, plane):
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(gate.check, [plane.scraper_token] * 16)) == {200}
    assert gate.reviews() == [1, 1]
    for gate.now in range(15, 600, 15):
        assert gate.check(plane.scraper_token) == 200
    assert gate.reviews() == [10, 2] and gate.writes == []


def test_a_right_that_is_given_or_taken_away_counts_when_the_cache_expires(gate, world, kube):
    token = account_token(kube, "late", namespace=world.namespace)
    assert gate.check(token) == 403

    def later(seconds):
        gate.now += seconds
        return gate.check(token)

    account_token(kube, "late", "podthaw-metrics", world.namespace)
    assert later(DENY_SECONDS - 1) == 403
    until(lambda: later(DENY_SECONDS) == 200)
    kube.kubectl("delete", "clusterrolebinding", f"{world.namespace}-late")
    until(lambda: later(ALLOW_SECONDS) == 403)
    gate.proxy.fail("down")
    assert later(DENY_SECONDS) == 503, "an outage must not bring back a right that was taken away"


@pytest.mark.slow  # the API server itself caches a token for 10 s
def test_a_token_ends_with_its_account(gate, world, kube):
    token = account_token(kube, "gone", "podthaw-metrics", world.namespace)
    assert gate.check(token) == 200
    kube.kubectl("delete", "serviceaccount", "gone", "-n", world.namespace)
    until(lambda: Gate(world).check(token) == 401)
    gate.now += TOKEN_SECONDS
    assert gate.check(token) == 401


@pytest.mark.parametrize("fault", ["down", 500, 403])
def test_in_an_outage_a_known_token_works_for_an_hour_and_no_other_does(gate, plane, fault):
    assert gate.check(plane.scraper_token) == 200
    gate.proxy.fail(fault)
    assert gate.check(plane.admin_token) == gate.check("made-up") == 503
    for gate.now in (TOKEN_SECONDS, ALLOW_SECONDS, OUTAGE_SECONDS - 11):
        assert gate.check(plane.scraper_token) == 200
    gate.now = OUTAGE_SECONDS
    assert gate.check(plane.scraper_token) == 503
    gate.proxy.fail(None)
    gate.now += 15
    assert gate.check(plane.scraper_token) == 200


@pytest.mark.parametrize(("addresses", "most_reviews"), [(1, 25), (40, 125)])
def test_a_flood_of_tokens_reaches_the_api_server_as_a_trickle_and_locks_no_scraper_out(
    gate, plane, addresses, most_reviews
):
    assert gate.check(plane.scraper_token) == 200
    statuses = set()
    for number in range(12_000):
        gate.now = number / 100
        statuses.add(gate.check(f"made-up-{number}", f"198.51.100.{number % addresses}"))
        if number % 1500 == 0:
            assert gate.check(plane.scraper_token, "198.51.100.0") == 200
    assert statuses == {401, 429} and gate.reviews()[0] <= most_reviews
    assert gate.check(plane.admin_token, "192.0.2.2") == 200, "a scraper that is new"


def test_the_caches_are_bounded_and_bad_tokens_push_out_no_good_one(gate, plane, monkeypatch):
    monkeypatch.setattr(access, "MAX_CACHED", 4)
    assert gate.check(plane.scraper_token) == 200
    for number in range(12):
        assert gate.check(f"made-up-{number}", f"198.51.100.{number}") == 401
    assert len(gate.access._refused) == len(gate.access._suspects) == 4
    gate.proxy.fail("down")
    assert gate.check(plane.scraper_token) == 200


@pytest.mark.parametrize(
    "token",
    ["", "a b", "\xff", "a.b.c", "a.W10.c", "a.eyJhdWQiOjF9.c", "a." + "W1tb" * 7000 + ".c"],
    ids=lambda token: repr(token[:20]),
)
def test_a_malformed_token_is_refused_and_degrades_nothing(gate, token):
    assert gate.check(token, STRANGER) == 401 and gate.client.refusals.current() == []


def test_an_api_server_that_hangs_holds_only_half_of_the_ports_connections(gate, plane, monkeypatch):
    assert gate.check(plane.scraper_token) == 200
    answering, send = threading.Event(), gate.client.slow_request
    monkeypatch.setattr(gate.client, "slow_request", lambda *request: answering.wait(60) and send(*request))
    with ThreadPoolExecutor(40) as pool:
        checks = [pool.submit(gate.check, "made-up", STRANGER) for _ in range(40)]
        until(lambda: sum(check.done() for check in checks) == 8)
        assert gate.check(plane.scraper_token) == 200
        answering.set()
    assert sorted(check.result() for check in checks) == [401] * 32 + [429] * 8 and gate.reviews() == [2, 1]
