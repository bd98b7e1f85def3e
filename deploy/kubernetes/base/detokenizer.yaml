apiVersion: apps/v1
kind: Deployment
metadata: {name: detokenizer}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector: {matchLabels: {stage: detokenizer}}
  template:
    metadata:
      labels: {stage: detokenizer}
    spec:
      containers:
        - name: stage
          command: [python, -m, detokenizer, --alive-file, /tmp/alive, --ready-file, /tmp/ready]
          resources: {requests: {cpu: 200m, memory: 200Mi}}
