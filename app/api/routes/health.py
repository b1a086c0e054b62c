"""GET /health and GET /metrics. Neither waits for the engine."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Literal, TypedDict

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from app.api.context import WorkerState, context_of
from app.api.encoding import json_response
from model.engine import stats

FAMILIES: dict[str, Any] = {
    "gauge": GaugeMetricFamily,
    "counter": CounterMetricFamily,
    "histogram": HistogramMetricFamily,
}


class Health(TypedDict):
    status: Literal["ok", "shutting down", "engine stopped"]


class ServerCollector(Collector):
    def __init__(self, worker: WorkerState) -> None:
        self.worker = worker

    def collect(self) -> Iterator[Metric]:
        totals = {model.name: self.worker.stats.totals(number) for number, model in enumerate(self.worker.models)}
        for metric in next(iter(totals.values())):
            labels = ["model_name", metric.label] if metric.label else ["model_name"]
            family = FAMILIES[metric.kind](metric.name, metric.help, labels=labels)
            for name, cells_of in totals.items():
                if metric in cells_of:
                    _add_series(family, metric, name, cells_of[metric])
            yield family


def _add_series(family: Any, metric: stats.Metric, model: str, cells: list[float]) -> None:
    if metric.kind == "histogram":
        *counts, total = cells
        bounds = [*map(str, metric.buckets), "+Inf"]
        family.add_metric([model], list(zip(bounds, accumulate(counts), strict=True)), total)
    elif metric.label:
        for value, cell in zip(metric.values, cells, strict=True):
            family.add_metric([model, value], cell)
    else:
        family.add_metric([model], cells[0])


async def metrics(request: Request) -> Response:
    """The whole server's metrics, for Prometheus."""
    text = generate_latest(ServerCollector(context_of(request).worker))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def health(request: Request) -> Response:
    """200 while the server takes work. 503 once it is shutting down, or its engine has stopped."""
    worker = context_of(request).worker
    if worker.draining:
        return json_response(Health(status="shutting down"), 503)
    if worker.has_lost_engine:
        return json_response(Health(status="engine stopped"), 503)
    return json_response(Health(status="ok"))
