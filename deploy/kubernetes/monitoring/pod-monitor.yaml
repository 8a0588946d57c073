apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: fp8serve
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: fp8serve}
  # Gives job="fp8serve", which the alerts look for.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
