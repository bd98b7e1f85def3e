# For models and weights that change through the API. Add TOKENLINE_ADMIN_KEY to the secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - target: {kind: Deployment, name: worker}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/command
        value: [python, -m, tokenline.supervisor, --alive-file, /tmp/alive, --ready-file, /tmp/ready]
