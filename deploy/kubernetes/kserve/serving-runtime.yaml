apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: fp8serve
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8002"
  supportedModelFormats:
    - {name: fp8serve, autoSelect: true}
  protocolVersions: [grpc-v2]
  containers:
    - name: kserve-container
      image: registry.example.com/fp8serve:cuda
      # KServe fills in the InferenceService's name, and puts its storageUri at /mnt/models.
      args: [serve, "{{.Name}}=/mnt/models", --device=cuda, --log-format=json]
      ports:
        # By this name Knative knows to speak HTTP/2.
        - {name: h2c, containerPort: 8001, protocol: TCP}
      readinessProbe:
        exec: {command: [fp8serve, health]}
        timeoutSeconds: 5
      resources:
        requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
        limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
        runAsNonRoot: true
