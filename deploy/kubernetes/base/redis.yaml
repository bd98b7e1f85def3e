apiVersion: apps/v1
kind: StatefulSet
metadata: {name: redis}
spec:
  serviceName: redis
  selector: {matchLabels: {stage: redis}}
  template:
    metadata:
      labels: {stage: redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: redis
          image: redis:7.4-alpine
          # --maxmemory is half of the memory limit, since rewriting the append-only file can take as much again.
          args: [
            --appendonly, "yes",
            --save, "",
            --maxmemory, 2gb,
            --maxmemory-policy, noeviction,
            --lazyfree-lazy-expire, "yes",
            --requirepass, $(REDISCLI_AUTH),
          ]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: tokenline, key: REDIS_PASSWORD}}
          ports: [{containerPort: 6379}]
          volumeMounts: [{name: data, mountPath: /data}]
          resources: {requests: {cpu: 200m, memory: 2Gi}, limits: {memory: 4Gi}}
          livenessProbe: {tcpSocket: {port: 6379}}
          readinessProbe:
            exec: {command: [sh, -c, redis-cli ping | grep -q PONG]}
            periodSeconds: 2
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  selector: {stage: redis}
  ports: [{port: 6379}]
