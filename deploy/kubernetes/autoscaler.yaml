apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: fp8serve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: fp8serve}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # From monitoring/adapter-values.yaml. CPU use says nothing about a GPU's load.
    - type: Pods
      pods:
        metric: {name: fp8serve_waiting_requests}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
