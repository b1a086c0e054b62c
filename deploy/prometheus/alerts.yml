groups:
  - name: gpt2-server
    rules:
      - alert: Gpt2Down
        expr: up{job="gpt2-server"} == 0 or absent(up{job="gpt2-server"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer. Unless it is still loading its model, its log says why.

      # The server exits when its engine fails, and may be back between two scrapes, with its error count at zero.
      - alert: Gpt2Restarted
        expr: changes(gpt2:start_time_seconds[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The server has restarted. Unless you did that, its log says why.

      - alert: Gpt2WorkerReplaced
        expr: increase(gpt2:worker_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: An HTTP worker died or hung, and its open requests were lost. See the server's log.

      - alert: Gpt2Restarting
        expr: resets(gpt2:engine_heartbeats_total[30m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: The server has restarted three times in half an hour. Its log says why.

      - alert: Gpt2RequestsFailing
        expr: increase(vllm:request_success_total{finished_reason="error"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests that had been accepted ended in an error. See the server's log.

      - alert: Gpt2Overloaded
        expr: rate(gpt2:requests_refused_total{reason="overloaded"}[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The queue is full, and requests get 429. Add a replica.

      - alert: Gpt2SlowFirstToken
        expr: histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over two seconds for its first token. If the queue is long, add a replica.
