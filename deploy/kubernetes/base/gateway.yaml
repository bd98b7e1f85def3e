apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector: {matchLabels: {stage: gateway}}
  template:
    metadata:
      labels: {stage: gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # The 20 s of preStop, then up to 25 s of draining (--drain-timeout), and a margin.
      terminationGracePeriodSeconds: 55
      containers:
        - name: stage
          command: [python, -m, gateway, --alive-file, /tmp/alive, --ready-file, /tmp/ready]
          args: [--host, 0.0.0.0]
          ports: [{name: http, containerPort: 8000}, {name: grpc, containerPort: 8001}]
          resources: {requests: {cpu: 500m, memory: 300Mi}}
          # Serves on until the service has dropped it. Only then does it get SIGTERM, and drain.
          lifecycle: {preStop: {exec: {command: [sleep, "20"]}}}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {stage: gateway}
  ports: [{name: http, port: 8000}, {name: grpc, port: 8001}]
