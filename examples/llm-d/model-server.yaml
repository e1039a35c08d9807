# vLLM on the four chips of a v6e host, as a model server of llm-d. See docs/serving.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: torchtpu-vllm
spec:
  replicas: 1
  selector:
    matchLabels: &labels
      app: torchtpu-vllm
  template:
    metadata:
      labels: *labels
    spec:
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 2x2
      containers:
        - name: vllm
          image: torchtpu-vllm # built from the Dockerfile here, and pushed to your registry
          args:
            - meta-llama/Meta-Llama-3-8B-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --tensor-parallel-size=4
            - --max-num-seqs=64
            - --max-num-batched-tokens=2048
          env:
            - { name: TORCH_TPU_CACHE_DIR, value: /cache/programs }
            - { name: HF_HOME, value: /cache/models }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: hugging-face, key: token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            limits:
              google.com/tpu: 4
          startupProbe: # a first start compiles every bucket
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            failureThreshold: 360
          livenessProbe:
            httpGet: { path: /health, port: http }
          readinessProbe:
            httpGet: { path: /v1/models, port: http }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: cache # make it a persistent volume, and new pods compile nothing
          emptyDir: {}
        - name: shared-memory
          emptyDir: { medium: Memory }
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: torchtpu-vllm
spec:
  selector:
    matchLabels:
      app: torchtpu-vllm
  targetPorts:
    - number: 8000
  endpointPickerRef: # the Service of llm-d's scheduler
    name: torchtpu-vllm-epp
    port:
      number: 9002
