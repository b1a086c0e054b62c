"""API keys, origins, and what the log gives away."""

import json
import os

import pytest

from app.api.access import AccessRules, check_access_settings
from app.api.route_table import ROUTES
from app.settings import ServerSettings
from tests.client import metric, wait_until

ALICE, BOB = ({"authorization": f"Bearer {name}-secret"} for name in ("alice", "bob"))
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded(serving):
    env = os.environ | {"GPT2_API_KEY": "alice-secret bob-secret", "GPT2_LOG_FORMAT": "json"}
    with serving("--cors-origin=HTTPS://App.example:443/", "--allowed-host=gpt2.example", env=env) as running:
        yield running


def test_the_key_guards_everything_but_health_metrics_and_the_pages(guarded):
    _, http = guarded
    routes = [(route.method, route.path) for route in ROUTES]
    routes += [("GET", path) for path in ("/docs", "/openapi.json", "/static/index.html", "/nowhere")]
    open_paths = {"/", "/health", "/ping", "/metrics", "/docs", "/openapi.json", "/static/index.html"}
    for method, path in routes:
        for wrong in ("", "Bearer", "Bearer alice-secre", "Basic alice-secret", "Bearer é".encode()):
            status = http.request(method, path, headers={"authorization": wrong}).status_code
            assert status == (200 if method == "GET" and path in open_paths else 401), (method, path)
        assert http.request(method, path, headers=BOB).status_code != 401
    assert "swagger-ui" in http.get("/docs/", follow_redirects=True).text
    paths = http.get("/openapi.json").json()["paths"]
    assert paths["/generate"]["post"]["security"] == [{"key": []}]
    assert "security" not in paths["/health"]["get"]


def test_prefixes_are_not_reused_across_keys(guarded):
    _, http = guarded
    for headers, hits in ((ALICE, 0), (BOB, 0), (ALICE, 63)):
        before = metric(http, "vllm:prefix_cache_hits_total")
        http.post("/generate", json={"prompt": list(range(64)), "max_tokens": 1}, headers=headers).raise_for_status()
        assert metric(http, "vllm:prefix_cache_hits_total") - before == hits


def test_only_the_allowed_origin_may_call(guarded):
    _, http = guarded
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert http.options("/generate", headers=asking | {"origin": ORIGIN}).status_code == 200
    refused = http.post("/generate", json={"prompt": "a"}, headers={"origin": ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)
    assert (
        http.post("/generate", json={"prompt": "a"}, headers=ALICE | {"origin": "https://b.example"}).status_code == 403
    )


def test_another_services_key_is_no_misspelling_of_ours(monkeypatch):
    monkeypatch.setenv("GPT4_API_KEY", "theirs")
    assert check_access_settings(ServerSettings()) is None


def test_a_refused_origin_is_named_in_the_log_even_in_a_preflight(guarded):
    server, http = guarded
    asking = {"access-control-request-method": "POST", "origin": "http://localhost:8129"}
    assert http.options("/generate", headers=asking).status_code == 403
    wait_until(
        lambda: "Origin http://localhost:8129. If that is yours, name it with --cors-origin" in server.log.read_text()
    )


@pytest.mark.parametrize(("method", "path"), [("POST", "/tokenize"), ("GET", "/"), ("GET", "/metrics")])
def test_a_page_that_points_its_own_name_at_loopback_is_refused(guarded, method, path):
    _, http = guarded
    allowed = ["localhost:8000", "127.0.0.1", "[::1]:80", "LOCALHOST.", "app.localhost", "gpt2.example:443"]
    refused = ["other.example:8000", "localhost.other.example", "127.0.0.1.other.example", "[", "gpt2.example.other"]
    for host in allowed + refused:
        headers = ALICE | {"host": host, "origin": f"http://{host}"}
        status = http.request(method, path, json={"prompt": "a"}, headers=headers).status_code
        assert status == (200 if host in allowed else 403), host
        assert http.get("/health", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("address", "allowed", "answers"),
    [
        ("127.0.0.1", None, False),
        ("::1", None, False),
        ("127.0.0.1", ["*"], True),
        ("0.0.0.0", None, True),
        ("0.0.0.0", ["server"], False),
    ],
)
def test_names_are_checked_on_loopback_and_wherever_some_are_listed(address, allowed, answers):
    rules = AccessRules(ServerSettings(host=address, allowed_host=allowed), address)
    assert rules.allows_host("other.example") == answers


def test_the_log_has_a_request_id_and_nothing_private(guarded):
    server, http = guarded
    body = {"prompt": "my secret", "max_tokens": 2, "logit_bias": {"3200": 100}}
    http.post("/generate?secret", json={"secret": 1}, headers=ALICE | {"x-request-id": 'secret" forged="1'})
    http.get("/secret", headers=ALICE)
    reply = http.post("/generate", json=body, headers=ALICE | {"x-request-id": "trace-1"})
    assert (reply.json()["text"], reply.headers["x-request-id"]) == (" secret secret", "trace-1")
    wait_until(lambda: "trace-1" in server.log.read_text())
    assert "secret" not in server.log.read_text()
    *_, last = map(json.loads, server.log.read_text().splitlines())
    assert (
        last.items() >= {"request_id": "trace-1", "route": "/generate", "status": 200, "completion_tokens": 2}.items()
    )
