# Three nodes on shared storage, with warm VMs, for labelled namespaces only.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {name: windows}
    patch: |
      - {op: replace, path: /spec/vmidRange/max, value: 9131}
  - target: {kind: VmPool}
    patch: |
      - {op: add, path: /spec/warm, value: 4}
      - {op: add, path: /spec/sharing, value: {default: {weight: 1}}}
      - {op: add, path: /spec/reserve, value: {memoryMiB: 4096, storagePercent: 10}}
      - {op: add, path: /spec/nodes, value: [{name: pve1}, {name: pve2}, {name: pve3}]}
      - {op: add, path: /spec/namespaceSelector, value: {matchLabels: {malware-lab: "true"}}}
