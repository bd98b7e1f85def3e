# Needs the secret and the image that docs/deploying.md describes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: tokenline}
    includeSelectors: true
resources: [redis.yaml, broker.yaml, gateway.yaml, tokenizer.yaml, worker.yaml, detokenizer.yaml, policies.yaml]
images:
  - {name: tokenline, newName: tokenline, newTag: 0.1.0}
configMapGenerator:
  - name: tokenline
    literals:
      - TOKENLINE_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - TOKENLINE_BROKER_ADDRESS=tcp://broker:5555
      - TOKENLINE_LOG_FORMAT=json
patches:
  - path: every-stage.yaml
    target: {kind: Deployment}
