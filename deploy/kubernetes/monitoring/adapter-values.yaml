# Values for the Helm chart of prometheus-adapter, which gives the autoscaler its metric.
rules:
  custom:
    # Seconds of waiting per second: the mean length of a replica's queues, which a gauge only samples.
    - seriesQuery: fp8serve_queue_duration_seconds_sum{namespace!="", pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: "^.*$", as: fp8serve_waiting_requests}
      metricsQuery: sum by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[2m]))
