# ../kubernetes, with the torch engine and one GPU for each worker.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../kubernetes]
patches:
  - path: worker.yaml
    target: {kind: StatefulSet, name: eagerly-worker}
