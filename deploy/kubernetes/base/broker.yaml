apiVersion: apps/v1
kind: Deployment
metadata: {name: broker}
spec:
  # There is one broker. Streams wait while it is replaced.
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {stage: broker}}
  template:
    metadata:
      labels: {stage: broker}
    spec:
      containers:
        - name: stage
          command: [python, -m, broker, --alive-file, /tmp/alive, --ready-file, /tmp/ready]
          args: [--broker-address, "tcp://0.0.0.0:5555"]
          ports: [{containerPort: 5555}]
          resources: {requests: {cpu: 200m, memory: 200Mi}}
---
apiVersion: v1
kind: Service
metadata: {name: broker}
spec:
  # The other stages are ready only once they have reached the broker, so this must not wait for a probe.
  publishNotReadyAddresses: true
  selector: {stage: broker}
  ports: [{port: 5555}]
