apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:
  template:
    spec:
      containers:
        - name: stage
          # kustomization.yaml fills in BASE_IMAGE.
          image: BASE_IMAGE-cuda
          # A group's ranks share a pod, so it is scheduled and replaced whole.
          args: [--device, cuda, --tensor-parallel, "2"]
          resources: {limits: {cpu: 8, memory: 24Gi, nvidia.com/gpu: 2}}
