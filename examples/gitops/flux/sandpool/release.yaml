apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: sandpool, namespace: flux-system}
spec:
  releaseName: sandpool
  targetNamespace: sandpool
  interval: 10m
  install: {createNamespace: true}
  chart:
    spec:
      chart: charts/sandpool
      sourceRef: {kind: GitRepository, name: sandpool}
      reconcileStrategy: Revision
  values:
    image: {repository: YOUR-REGISTRY/sandpool}
