# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  fp8serve:
    image: fp8serve:cuda
    build:
      target: cuda
    environment:
      # Fail if no GPU works, where auto would use the CPU.
      FP8SERVE_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
