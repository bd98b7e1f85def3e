apiVersion: apps/v1
kind: Deployment
metadata: {name: tokenizer}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector: {matchLabels: {stage: tokenizer}}
  template:
    metadata:
      labels: {stage: tokenizer}
    spec:
      containers:
        - name: stage
          command: [python, -m, tokenizer_workers, --alive-file, /tmp/alive, --ready-file, /tmp/ready]
          resources: {requests: {cpu: 100m, memory: 400Mi}}
