apiVersion: v1
kind: Service
metadata:
  name: fp8serve
spec:
  # Headless, so that clients see every replica. A cluster IP would pin each client to one.
  clusterIP: None
  selector: {app.kubernetes.io/name: fp8serve}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
