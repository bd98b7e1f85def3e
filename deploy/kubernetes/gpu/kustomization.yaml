# Workers of two ranks, each rank on its own GPU, scaled on the backlog.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, autoscaler.yaml]
patches:
  - path: worker.yaml
# The worker's image is that of the other stages, with -cuda after its tag.
replacements:
  - source: {kind: Deployment, name: gateway, fieldPath: "spec.template.spec.containers.[name=stage].image"}
    targets:
      - select: {kind: Deployment, name: worker}
        fieldPaths: ["spec.template.spec.containers.[name=stage].image"]
        options: {delimiter: -cuda, index: 0}
