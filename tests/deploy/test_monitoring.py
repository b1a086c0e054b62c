"""The dashboard, the alerts and the autoscaler's metrics, against a real Prometheus that scrapes a real server."""

import json
import math
import re
import shutil
from pathlib import Path

import httpx
import pytest
import yaml

from tests.client import generate, wait_until
from tests.deploy.programs import DEPLOY, daemon, free_addresses, read_yaml, run

ALERTS = read_yaml(DEPLOY / "prometheus/alerts.yml")["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana/dashboards/gpt2-server.json").read_text())["panels"]
SELECTOR = re.compile(r"\b(?:(?:vllm|gpt2):\w+|up\b)(?:\{.*?\})?")


def query(prometheus, expression):
    response = prometheus.get("/query", params={"query": expression})
    assert response.status_code == 200, response.text
    return response.json()["data"]["result"]


@pytest.fixture(scope="module")
def prometheus(replica, tmp_path_factory):
    """Our configuration, but quicker, and with the labels that a pod has. It has seen the server work."""
    folder = shutil.copytree(DEPLOY / "prometheus", tmp_path_factory.mktemp("monitoring") / "prometheus")
    config = read_yaml(folder / "prometheus.yml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    [target] = config["scrape_configs"][0]["static_configs"]
    target.update(targets=[replica.address], labels={"namespace": "gpt2-server", "pod": "one"})
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    [address] = free_addresses(1)
    with (
        daemon(
            address,
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
            cwd=folder,
        ),
        httpx.Client(base_url=f"http://{address}/api/v1", timeout=60) as client,
    ):
        wait_until(lambda: client.get(f"http://{address}/-/ready").is_success and query(client, "up == 1"))
        for _ in range(3):
            generate(replica.http, "One, two, three, " * 20, max_tokens=16, ignore_eos=True)
        assert replica.http.post("/generate", json={"max_tokens": -1}).status_code == 400
        wait_until(lambda: query(client, 'increase(gpt2:requests_refused_total{reason="invalid"}[5m]) > 0'))
        yield client


def assert_series_exist(prometheus, expression):
    """An expression can be empty, or fall back on `or`, both when all is well and when a name is misspelt."""
    for selector in SELECTOR.findall(expression):
        assert query(prometheus, selector), selector


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_query_of_the_dashboard_has_data(prometheus, panel):
    for target in panel["targets"]:
        assert_series_exist(prometheus, target["expr"])
        series = query(prometheus, target["expr"].replace("$__rate_interval", "5m"))
        assert series
        for each in series:
            assert math.isfinite(float(each["value"][1]))
            assert set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))) == each["metric"].keys()


def test_every_alert_is_evaluated_on_series_that_exist_and_is_quiet(prometheus):
    def rules():
        return prometheus.get("/rules").json()["data"]["groups"][0]["rules"]

    # Gpt2Down is pending until the first scrape.
    wait_until(
        lambda: all(
            rule["health"] == "ok" and rule["state"] != "pending" for rule in rules() if rule["name"] == "Gpt2Down"
        )
    )
    assert [(rule["name"], rule["health"]) for rule in rules()] == [(alert["alert"], "ok") for alert in ALERTS]
    assert "firing" not in [rule["state"] for rule in rules()]
    for alert in ALERTS:
        assert_series_exist(prometheus, alert["expr"])


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_every_alert_fires_on_its_fault_and_not_before(alert, tmp_path):
    series = read_yaml(Path(__file__).with_name("faults.yml"))[alert["alert"]]
    firing = f'count(ALERTS{{alertname="{alert["alert"]}", alertstate="firing"}})'
    case = {
        "interval": "30s",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": firing, "eval_time": "15m", "exp_samples": []},
            {"expr": firing, "eval_time": "30m", "exp_samples": [{"labels": "{}", "value": 1}]},
        ],
    }
    test = {"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": [case]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(test))
    run("promtool", "test", "rules", tmp_path / "test.yml")


def test_the_adapters_rule_gives_the_metrics_that_the_autoscaler_asks_for(prometheus):
    [rule] = read_yaml(DEPLOY / "prometheus-adapter.yaml")["rules"]["custom"]
    offered = set()
    for series in query(prometheus, rule["seriesQuery"]):
        name = series["metric"]["__name__"]
        expression = rule["metricsQuery"]
        for field, value in {"Series": name, "LabelMatchers": 'pod="one"', "GroupBy": "pod"}.items():
            expression = expression.replace(f"<<.{field}>>", value)
        assert [each["metric"] for each in query(prometheus, expression)] == [{"pod": "one"}]
        offered.add(rule["name"]["as"].replace("${1}", re.match(rule["name"]["matches"], name)[1]))
    wanted = read_yaml(DEPLOY / "kubernetes/autoscaler.yaml")["spec"]["metrics"]
    assert offered == {metric["pods"]["metric"]["name"] for metric in wanted}
