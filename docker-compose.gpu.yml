# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  server:
    image: gpt2-server:cuda
    build:
      target: cuda
      args:
        TORCH_INDEX: ${TORCH_INDEX:-} # another build of PyTorch, for an older driver or card
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
