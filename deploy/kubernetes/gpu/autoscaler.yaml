apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: worker}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # Every gateway reports the whole cluster's figure, so the metrics adapter must take the maximum.
    - type: External
      external:
        metric: {name: tokenline_backlog_requests}
        target: {type: AverageValue, averageValue: "128"}
  # A worker takes minutes to replace, and leaves with its prefix cache.
  behavior: {scaleDown: {stabilizationWindowSeconds: 600}}
