apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      # A service's variables could be taken for misspelt settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      volumes:
        - {name: models, emptyDir: {}}
      containers:
        - name: stage
          image: tokenline
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models}
          envFrom:
            - configMapRef: {name: tokenline}
            - secretRef: {name: tokenline}
          env:
            - {name: TOKENLINE_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379"}
          # A stage that is stuck exits by itself. This is for one that is frozen.
          livenessProbe:
            exec: {command: [sh, -c, "find /tmp/alive -newermt '-30 seconds' | grep -q ."]}
            initialDelaySeconds: 30
          readinessProbe:
            exec: {command: [sh, -c, "find /tmp/ready -newermt '-10 seconds' | grep -q ."]}
            periodSeconds: 2
