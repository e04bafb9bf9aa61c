# `docker compose up` runs the gateway and the hosted engine on one NVIDIA GPU.
# .env.example has the settings, and docs/guides/deployment.md the other ways to run it.
#
# The profiles vllm, sglang and replicas add engines, and the gateway has to be pointed at those.
# So choose them with a file from deploy/presets, which does both.

name: burstgate

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 2h # the first start downloads the model

x-confined: &confined
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-hosted: &hosted
  <<: *confined
  build: { context: ., target: engine, args: [TORCH_INDEX] }
  # Every user of the host can reach a container. An open engine would be a way round the gateway's key.
  entrypoint:
    - sh
    - -c
    - >-
      [ -z "$$GATEWAY_HAS_KEY" ] ||
      : "$${BURSTGATE_API_KEY:?the gateway has a key, so set BURSTGATE_ENGINE_API_KEY in .env too}";
      exec burstgate "$$@"
    - burstgate
  command: [engine, --host, 0.0.0.0, --port, "8000"]
  environment:
    GATEWAY_HAS_KEY: ${BURSTGATE_API_KEY:+yes}
    BURSTGATE_MODEL:
    BURSTGATE_REVISION:
    BURSTGATE_API_KEY: ${BURSTGATE_ENGINE_API_KEY:-}
    # Not auto: a GPU that cannot be used should be an error, and not a slow service.
    BURSTGATE_DEVICE: cuda
    BURSTGATE_DTYPE:
    BURSTGATE_QUANTIZE:
    BURSTGATE_SPECULATE:
    BURSTGATE_DRAFT_TOKENS:
    BURSTGATE_KV_TOKENS:
    HF_TOKEN:
  volumes: ["models:/models"]
  healthcheck:
    <<: *health
    test: &engine-health
      - CMD
      - python3
      - -c
      - >-
        import http.client, sys; c = http.client.HTTPConnection("127.0.0.1:8000");
        c.request("GET", "/health"); sys.exit(c.getresponse().status != 200)

x-external: &external
  restart: unless-stopped
  ipc: host # its workers share memory
  volumes:
    # Not the gateway's cache: these images run as root, and would leave files it cannot replace.
    - &external-cache external-models:/root/.cache
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
  healthcheck:
    <<: *health
    test: *engine-health

# Runs the words that follow it, unless there is no key. A check in Compose itself would also stop
# the stacks that have neither of these engines.
x-with-key: &with-key >-
  : "$${BURSTGATE_ENGINE_API_KEY:?this engine needs a key, so set that variable in .env}"; exec "$$@"

services:
  gateway:
    <<: *confined
    build: { context: ., target: gateway }
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1}:${GATEWAY_PORT:-8000}:8000"]
    environment:
      BURSTGATE_MODEL:
      BURSTGATE_REVISION:
      BURSTGATE_API_KEY:
      BURSTGATE_ALLOW_ORIGIN:
      BURSTGATE_ENGINE: ${BURSTGATE_ENGINE:-hosted=http://engine:8000}
      BURSTGATE_ENGINE_API_KEY:
      BURSTGATE_SERVED_MODEL_NAME:
      BURSTGATE_FORMAT:
      BURSTGATE_REQUEST_DEFAULTS:
      BURSTGATE_STRICT_TOOLS:
      BURSTGATE_RECOVER:
      BURSTGATE_THINKING_BUDGET:
      BURSTGATE_LOOP_TOKENS:
      BURSTGATE_TOOL_DELTAS:
      BURSTGATE_ON_TRUNCATION:
      BURSTGATE_INVALID_CALLS:
      BURSTGATE_REASONING_FIELD:
      BURSTGATE_KEEP_FAILED:
      BURSTGATE_STORE:
      BURSTGATE_STORE_TTL:
      BURSTGATE_STORE_MAX_BYTES:
      BURSTGATE_HEARTBEAT:
      BURSTGATE_CLIENT_TIMEOUT:
      BURSTGATE_STALL_TIMEOUT:
      BURSTGATE_DRAIN_TIMEOUT:
      BURSTGATE_MAX_CONCURRENCY:
      BURSTGATE_MAX_BODY_BYTES:
      BURSTGATE_MAX_TOTAL_BODY_BYTES:
      BURSTGATE_PROMPT_CACHE_BYTES:
      BURSTGATE_TOKENIZER_LIBRARY:
      BURSTGATE_WORKERS:
      HF_TOKEN:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_SERVICE_NAME:
      OTEL_RESOURCE_ATTRIBUTES:
      OTEL_TRACES_SAMPLER:
      OTEL_TRACES_SAMPLER_ARG:
    read_only: true
    tmpfs: [/tmp]
    volumes: ["models:/models"]
    stop_grace_period: ${GATEWAY_STOP_GRACE:-45s} # longer than the drain
    # The gateway waits for its engines by itself. This order has it drain before they are stopped.
    depends_on:
      engine: &started { condition: service_started, required: false }
      engine-2: *started
      vllm: *started
      sglang: *started
    healthcheck:
      <<: *health
      test:
        - CMD
        - python3
        - -c
        - >-
          import http.client, sys; c = http.client.HTTPConnection("127.0.0.1:8000");
          c.request("GET", "/ready"); sys.exit(c.getresponse().status != 200)

  engine:
    <<: *hosted
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["${ENGINE_GPU:-0}"], capabilities: [gpu] }]

  engine-2:
    <<: *hosted
    profiles: [replicas]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["${ENGINE_2_GPU:-1}"], capabilities: [gpu] }]

  vllm:
    <<: *external
    profiles: [vllm]
    image: ${VLLM_IMAGE:-vllm/vllm-openai:v0.36.0}
    entrypoint: [sh, -c, *with-key, burstgate, vllm, serve]
    command: >-
      ${BURSTGATE_MODEL:-Qwen/Qwen3-0.6B} --host 0.0.0.0 --port 8000
      --enable-scale-out --enable-prompt-tokens-details --scheduling-policy priority
      --structured-outputs-config '{"backend": "xgrammar"}'
      --middleware burstgate_guard.RequireKey
      ${VLLM_SPECULATION:+--speculative-config '${VLLM_SPECULATION}'}
      ${BURSTGATE_REVISION:+--revision '${BURSTGATE_REVISION}' --tokenizer-revision '${BURSTGATE_REVISION}'}
      ${VLLM_ARGUMENTS:-}
    environment:
      BURSTGATE_ENGINE_API_KEY:
      VLLM_API_KEY: ${BURSTGATE_ENGINE_API_KEY:-}
      VLLM_NO_USAGE_STATS: "1"
      VLLM_XGRAMMAR_CACHE_MB:
      PYTHONPATH: /opt/burstgate
      HF_TOKEN:
    volumes:
      - *external-cache
      # vLLM's own key leaves some routes open, and one of them generates. This middleware shuts them.
      - ./engine_adapter/children/for_vllm:/opt/burstgate:ro

  sglang:
    <<: *external
    profiles: [sglang]
    image: ${SGLANG_IMAGE:-lmsysorg/sglang:v1.0.1}
    entrypoint: [sh, -c, *with-key, burstgate, python3, -m, sglang.launch_server]
    command: >-
      --model-path ${BURSTGATE_MODEL:-Qwen/Qwen3-0.6B} --host 0.0.0.0 --port 8000
      --incremental-streaming-output --grammar-backend xgrammar --mm-preprocess-cache-size-mb 256
      ${BURSTGATE_ENGINE_API_KEY:+--api-key='${BURSTGATE_ENGINE_API_KEY}'}
      ${SGLANG_SPECULATION:---speculative-algorithm NGRAM --speculative-ngram-max-bfs-breadth 1 --max-running-requests 256}
      ${BURSTGATE_REVISION:+--revision '${BURSTGATE_REVISION}'}
      ${SGLANG_ARGUMENTS:-}
    environment:
      BURSTGATE_ENGINE_API_KEY:
      HF_TOKEN:

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment: # it can be looked at and not changed, so there is no password to keep
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/burstgate.json
    volumes: ["./deploy/grafana:/etc/grafana/provisioning:ro"]
    depends_on: [prometheus]

volumes:
  models:
  external-models:
  prometheus:
