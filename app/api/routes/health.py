"""GET /health and GET /metrics. Neither waits for the engine."""

from collections.abc import Iterator
from itertools import accumulate

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from app.api.context import WorkerState, context_of
from app.api.encoding import json_response


class ServerCollector(Collector):
    def __init__(self, worker: WorkerState) -> None:
        self.worker = worker

    def collect(self) -> Iterator[Metric]:
        model = self.worker.model.name
        for metric, cells in self.worker.stats.totals().items():
            labels = ["model_name", metric.label] if metric.label else ["model_name"]
            if metric.kind == "histogram":
                *counts, total = cells
                bounds = [*map(str, metric.buckets), "+Inf"]
                histogram = HistogramMetricFamily(metric.name, metric.help, labels=labels)
                histogram.add_metric([model], list(zip(bounds, accumulate(counts), strict=True)), total)
                yield histogram
                continue
            kind = GaugeMetricFamily if metric.kind == "gauge" else CounterMetricFamily
            family = kind(metric.name, metric.help, labels=labels)
            for index, cell in enumerate(cells):
                family.add_metric([model, metric.values[index]] if metric.label else [model], cell)
            yield family


async def metrics(request: Request) -> Response:
    """The whole server's metrics, for Prometheus."""
    text = generate_latest(ServerCollector(context_of(request).worker))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def health(request: Request) -> Response:
    """200 while the server takes work. 503 once it is shutting down, or its engine has stopped."""
    worker = context_of(request).worker
    if worker.draining:
        return json_response({"status": "shutting down"}, 503)
    if worker.engine.failure:
        return json_response({"status": "engine stopped"}, 503)
    return json_response({"status": "ok"})
