# Two gateways in front of vLLM pods that may come and go. It has not run on a cluster.
# docs/guides/deployment.md has the steps, and says what each of the waits is for.
apiVersion: v1
kind: ConfigMap
metadata: { name: burstgate }
data:
  models.toml: |
    [models.qwen]
    model = "Qwen/Qwen3-8B"
    engine = ["vllm=dns+http://qwen:8000"]
    recover = 1
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: burstgate }
spec:
  replicas: 2
  selector: { matchLabels: { app: burstgate } }
  template:
    metadata: { labels: { app: burstgate } }
    spec:
      enableServiceLinks: false # or the service would set BURSTGATE_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 140 # longer than the sleep and the drain together
      containers:
        - name: gateway
          image: burstgate # from the Dockerfile, in a registry of yours
          args: [serve, --host, 0.0.0.0, --models, /config/models.toml, --drain-timeout, "120"]
          env:
            - name: BURSTGATE_API_KEY
              valueFrom: { secretKeyRef: { name: burstgate, key: api-key } }
            - name: BURSTGATE_ENGINE_API_KEY
              valueFrom: { secretKeyRef: { name: burstgate, key: engine-api-key } }
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: burstgate, key: redis-password } }
            - { name: BURSTGATE_STORE, value: "redis://:$(REDIS_PASSWORD)@redis:6379" }
          ports: [{ name: http, containerPort: 8000 }]
          startupProbe: { httpGet: { path: /health, port: http }, failureThreshold: 30 }
          livenessProbe: { httpGet: { path: /health, port: http }, timeoutSeconds: 10 }
          readinessProbe: { httpGet: { path: /ready, port: http }, timeoutSeconds: 10 }
          lifecycle: { preStop: { sleep: { seconds: 10 } } } # until the service stops routing here
          resources: { requests: { cpu: "1", memory: 1Gi } }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /config }
            - { name: scratch, mountPath: /models, subPath: models }
            - { name: scratch, mountPath: /tmp, subPath: tmp }
      volumes:
        - { name: config, configMap: { name: burstgate } }
        - { name: scratch, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata: { name: burstgate }
spec:
  selector: { app: burstgate }
  ports: [{ name: http, port: 8000 }]
---
# Stored responses, so that either gateway can continue them. They end with this pod.
apiVersion: apps/v1
kind: Deployment
metadata: { name: redis }
spec:
  strategy: { type: Recreate } # two at once would each hold half of the responses
  selector: { matchLabels: { app: redis } }
  template:
    metadata: { labels: { app: redis } }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: redis:7
          args: [--save, "", --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: burstgate, key: redis-password } }
          ports: [{ name: redis, containerPort: 6379 }]
          readinessProbe: { tcpSocket: { port: redis } }
          resources: { requests: { memory: 1Gi } } # twice --store-max-bytes
          securityContext:
            runAsUser: 999
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata: { name: redis }
spec:
  selector: { app: redis }
  ports: [{ name: redis, port: 6379 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: redis }
spec:
  podSelector: { matchLabels: { app: redis } }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: { matchLabels: { app: burstgate } } }]
      ports: [{ port: redis }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: qwen }
spec:
  replicas: 2
  strategy: { rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } } # a surge needs a spare GPU
  progressDeadlineSeconds: 2400
  selector: { matchLabels: { app: qwen } }
  template:
    metadata: { labels: { app: qwen } }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 180
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          args:
            - Qwen/Qwen3-8B
            - --port=8000
            - --enable-scale-out
            - --enable-prompt-tokens-details
            - --scheduling-policy=priority
            - --middleware=burstgate_guard.RequireKey
          env:
            - { name: PYTHONPATH, value: /opt/burstgate }
            - { name: VLLM_NO_USAGE_STATS, value: "1" }
            - name: VLLM_API_KEY
              valueFrom: { secretKeyRef: { name: burstgate, key: engine-api-key } }
          ports: [{ name: http, containerPort: 8000 }]
          startupProbe: { httpGet: { path: /health, port: http }, failureThreshold: 180 }
          livenessProbe: { httpGet: { path: /health, port: http }, timeoutSeconds: 10 }
          readinessProbe: { httpGet: { path: /health, port: http }, timeoutSeconds: 10 }
          # DNS drops a stopping pod within 30 s. The rest of the sleep lets its turns finish.
          lifecycle: { preStop: { sleep: { seconds: 150 } } }
          resources: { limits: { nvidia.com/gpu: 1 } }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: guard, mountPath: /opt/burstgate }
      volumes:
        - { name: shm, emptyDir: { medium: Memory } }
        # vLLM's own key leaves some routes open, and one of them generates. A middleware shuts them.
        - { name: guard, configMap: { name: burstgate-guard } } # made in the guide's steps
---
apiVersion: v1
kind: Service
metadata: { name: qwen }
spec:
  clusterIP: None # headless: the name has the address of each ready pod
  selector: { app: qwen }
  ports: [{ name: http, port: 8000 }]
---
# Only the gateways may reach vLLM, which also listens on ports that no key guards.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: qwen }
spec:
  podSelector: { matchLabels: { app: qwen } }
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: { matchLabels: { app: burstgate } } }]
      ports: [{ port: http }]
