# Sync these from a parent Application: the waves then make the pools wait for the chart.
# Applied directly, the pools retry until their CRD and webhook are there.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: sandpool
  namespace: argocd
  annotations: {argocd.argoproj.io/sync-wave: "0"}
spec:
  project: default
  source:
    repoURL: https://git.example.com/lab/sandpool
    targetRevision: main
    path: charts/sandpool
    helm:
      valuesObject:
        image: {repository: YOUR-REGISTRY/sandpool}
        # Argo CD does not let the chart see whether an installation has this volume, so say it here.
        files: {bundled: {enabled: true}}
  destination: {name: in-cluster, namespace: sandpool}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: sandpool-pools
  namespace: argocd
  annotations: {argocd.argoproj.io/sync-wave: "1"}
spec:
  project: default
  source:
    repoURL: https://git.example.com/lab/sandpool
    targetRevision: main
    path: examples/gitops/pools/overlays/production
  destination: {name: in-cluster}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    retry:
      limit: 10
      backoff: {duration: 10s, factor: 2, maxDuration: 3m}
