# An example: the folder minilm of the claim fp8serve-models, served under the name minilm.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: minilm
spec:
  predictor:
    model:
      modelFormat: {name: fp8serve}
      protocolVersion: grpc-v2
      runtime: fp8serve
      storageUri: pvc://fp8serve-models/minilm
