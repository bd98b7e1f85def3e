# Workers of two ranks, each rank on its own GPU, scaled on the backlog.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, autoscaler.yaml]
patches:
  - path: worker.yaml
