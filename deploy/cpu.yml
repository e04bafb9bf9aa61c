# With no GPU:  docker compose -f docker-compose.yml -f deploy/cpu.yml up

services:
  engine:
    environment:
      BURSTGATE_DEVICE: cpu
    deploy: !reset null

  engine-2:
    environment:
      BURSTGATE_DEVICE: cpu
    deploy: !reset null
