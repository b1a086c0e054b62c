# For each alert, series in promtool's notation, a sample each 30 seconds: 15 minutes that are no cause for alarm, and
# then 15 of the fault.
Gpt2Down:
  up{job="gpt2-server"}: 1x28 0x1 0x29
Gpt2Restarted:
  gpt2:start_time_seconds: 1000x40 2215x19
Gpt2WorkerReplaced:
  gpt2:worker_restarts_total: 0x40 1x19
Gpt2Restarting:
  gpt2:engine_heartbeats_total: 0+30x15 0+30x14 0+30x9 0+30x9 0+30x9
Gpt2RequestsFailing:
  vllm:request_success_total{finished_reason="abort"}: 0+1x60
  vllm:request_success_total{finished_reason="error"}: 0x30 1+1x29
Gpt2Overloaded:
  gpt2:requests_refused_total{reason="invalid"}: 0+5x60
  gpt2:requests_refused_total{reason="overloaded"}: 0x28 5+5x31
Gpt2SlowFirstToken:
  vllm:time_to_first_token_seconds_bucket{le="1.0"}: 0+10x30 300x29
  vllm:time_to_first_token_seconds_bucket{le="4.0"}: 0+10x60
  vllm:time_to_first_token_seconds_bucket{le="+Inf"}: 0+10x60
