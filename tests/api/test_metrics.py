import pytest

from tests.client import COUNTING, metric, post, wait_until
from tests.faults.wire import ENDLESS, ask

COUNTERS = {
    "vllm:prompt_tokens_total": 6,
    "vllm:generation_tokens_total": 3,
    "vllm:request_queue_time_seconds_count": 1,
    "vllm:time_to_first_token_seconds_count": 1,
    "vllm:request_time_per_output_token_seconds_count": 1,
    "vllm:e2e_request_latency_seconds_count": 1,
    "vllm:inter_token_latency_seconds_count": 2,
    "vllm:request_prefill_time_seconds_count": 1,
    "vllm:request_decode_time_seconds_count": 1,
    "vllm:request_prompt_tokens_sum": 6,
    "vllm:request_generation_tokens_sum": 3,
    "vllm:request_max_num_generation_tokens_sum": 3,
}


@pytest.fixture(autouse=True)
def idle(http):
    wait_until(lambda: metric(http, "vllm:num_requests_running") == 0)


def test_a_request_is_counted_once(http):
    before = {name: metric(http, name) for name in COUNTERS}
    finished = metric(http, "vllm:request_success_total", finished_reason="length")
    steps = metric(http, "vllm:iteration_tokens_total_count")
    post(http, "/generate", prompt=COUNTING, max_tokens=3, temperature=0)
    assert {name: metric(http, name) - before[name] for name in COUNTERS} == COUNTERS
    assert metric(http, "vllm:request_success_total", finished_reason="length") == finished + 1
    assert metric(http, "vllm:iteration_tokens_total_count") - steps in (2, 3)
    finest, every = (metric(http, "vllm:time_to_first_token_seconds_bucket", le=edge) for edge in ("0.0002", "+Inf"))
    assert finest <= every == metric(http, "vllm:time_to_first_token_seconds_count")


@pytest.mark.parametrize(("path", "field", "tokens"), [("/score", "text", 14), ("/v1/embeddings", "input", 12)])
def test_each_text_that_is_scored_or_embedded_counts_as_a_sequence(http, path, field, tokens):
    expected = {
        "vllm:prompt_tokens_total": tokens,
        "vllm:request_prompt_tokens_sum": tokens,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:time_to_first_token_seconds_count": 0,
    }
    before = {name: metric(http, name) for name in expected}
    finished = metric(http, "vllm:request_success_total", finished_reason="stop")
    post(http, path, **{field: [COUNTING, COUNTING]})
    assert {name: metric(http, name) - before[name] for name in expected} == expected
    assert metric(http, "vllm:request_success_total", finished_reason="stop") == finished + 2


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
def test_a_client_that_leaves_frees_its_row_and_pages(http, path):
    aborted = metric(http, "vllm:request_success_total", finished_reason="abort")
    body = {"prompt": "Hello", "max_tokens": 30_000, "sliding_window": True, "ignore_eos": True, "stream": True}
    with http.stream("POST", path, json=body) as response:
        lines = response.iter_lines()
        next(lines)
        assert metric(http, "vllm:num_requests_running") == 1
        assert metric(http, "vllm:kv_cache_usage_perc") > 0
    wait_until(lambda: metric(http, "vllm:num_requests_running") == 0)
    assert metric(http, "vllm:kv_cache_usage_perc") == 0
    assert metric(http, "vllm:request_success_total", finished_reason="abort") == aborted + 1


def test_tokens_are_counted_as_they_come_even_when_they_are_not_streamed(server, http):
    before = metric(http, "vllm:generation_tokens_total")
    with ask(server, ENDLESS):
        wait_until(lambda: metric(http, "vllm:generation_tokens_total") > before + 50)


def test_what_clients_send_makes_no_new_series(http):
    lines = http.get("/metrics").text.count("\n")
    refused = metric(http, "gpt2:requests_refused_total", reason="invalid")
    for i in range(50):
        http.get(f"/unknown/{i}")
        post(http, "/v1/completions", model=f"model {i}", max_tokens=0)
    assert http.get("/metrics").text.count("\n") == lines
    assert metric(http, "gpt2:requests_refused_total", reason="invalid") == refused + 50
