# Adds llama-server, and shows it and the gateway one folder of GGUFs. The llamacpp preset uses it.

x-gguf: &gguf
  type: bind
  source: ${GGUF_FOLDER:?Name the folder that holds your GGUF}
  target: /gguf
  read_only: true

services:
  gateway:
    volumes: [*gguf]
    depends_on: [llamacpp]

  llamacpp:
    image: ${LLAMACPP_IMAGE:?Name the server image of llama.cpp for your hardware}
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    command: >-
      --model '${BURSTGATE_MODEL}' --host 0.0.0.0 --port 8000 --no-webui
      --spec-type ngram-simple --spec-ngram-simple-size-n 8 --spec-ngram-simple-size-m 16
      ${LLAMACPP_ARGUMENTS:-}
    environment:
      LLAMA_API_KEY: ${BURSTGATE_ENGINE_API_KEY:?this engine needs a key, so set that variable in .env}
    volumes: [*gguf]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/health"]
      start_period: 10m
