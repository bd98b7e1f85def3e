apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec: {maxUnavailable: 1, selector: {matchLabels: {stage: gateway}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: tokenizer}
spec: {maxUnavailable: 1, selector: {matchLabels: {stage: tokenizer}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: worker}
spec: {maxUnavailable: 1, selector: {matchLabels: {stage: worker}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: detokenizer}
spec: {maxUnavailable: 1, selector: {matchLabels: {stage: detokenizer}}}
---
# Only the gateways can be reached from other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: tokenline}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tokenline}
    matchExpressions: [{key: stage, operator: NotIn, values: [gateway]}]
  ingress:
    - from: [{podSelector: {matchLabels: {app.kubernetes.io/name: tokenline}}}]
