# One small node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {name: windows}
    patch: |
      - {op: replace, path: /spec/vmidRange/max, value: 9101}
  - target: {name: linux}
    patch: |
      - {op: replace, path: /spec/vmidRange/max, value: 9201}
