apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:
  # On SIGTERM a worker's requests move to the others at once, so its successor must be ready first.
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector: {matchLabels: {stage: worker}}
  template:
    metadata:
      labels: {stage: worker}
    spec:
      # It outlives a restarted container, whose successor adopts the KV cache there. NCCL uses it too.
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
      containers:
        - name: stage
          command: [python, -m, gpu_workers, --alive-file, /tmp/alive, --ready-file, /tmp/ready]
          # A worker sizes its threads and its cache from its limits.
          resources: {limits: {cpu: 4, memory: 6Gi}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
