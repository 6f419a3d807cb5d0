# Apply this file. The pools wait for the chart, which brings their CRD and webhook.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata: {name: sandpool, namespace: flux-system}
spec:
  url: https://git.example.com/lab/sandpool
  ref: {branch: main}
  interval: 1m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: sandpool, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: sandpool}
  path: examples/gitops/flux/sandpool
  interval: 10m
  prune: true
  wait: true
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: sandpool-pools, namespace: flux-system}
spec:
  dependsOn: [{name: sandpool}]
  sourceRef: {kind: GitRepository, name: sandpool}
  path: examples/gitops/pools/overlays/production
  interval: 10m
  retryInterval: 1m
  prune: true
  wait: true
