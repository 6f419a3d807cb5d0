apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
clusterDomain: cluster.local
clusterDNS: [10.0.2.15]
authentication:
  x509: {clientCAFile: /given/proxy-ca.crt}
authorization: {mode: AlwaysAllow}
# The node is emulated, and slow.
runtimeRequestTimeout: 10m
evictionHard: {memory.available: 10Mi}
