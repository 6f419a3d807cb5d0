apiVersion: v2
name: sandpool
description: Leases disposable Proxmox VMs to malware-analysis jobs
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
keywords: [proxmox, sandbox, malware]
