apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fp8serve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: fp8serve}
