# Two pools of 8 slots for your own templates, whose guests or workers fetch their samples themselves, as in jobs.yaml.
# To send in files and get reports, start with profiles.yaml instead.
# Both reach Proxmox through the Secret `proxmox` in the controller's namespace.
# docs/proxmox.md builds the bridge vmbr8, on which each VM gets a VLAN of its own.
# `sandpool grants examples/pools.yaml examples/jobs.yaml` prints the commands that make the token.
apiVersion: sandpool.dev/v1alpha1
kind: VmPool
metadata:
  name: windows
spec:
  guestType: windows
  vmidRange: {min: 9100, max: 9107}
  template: {vmid: 9000}
  staleLeaseSeconds: 1800
  isolation:
    private: {bridge: vmbr8}
  proxmox:
    resourcePool: sandpool
    namePrefix: sandgnat
---
apiVersion: sandpool.dev/v1alpha1
kind: VmPool
metadata:
  name: linux
spec:
  guestType: linux
  vmidRange: {min: 9200, max: 9207}
  template: {vmid: 9001}
  staleLeaseSeconds: 600
  isolation:
    private: {bridge: vmbr8}
  proxmox:
    resourcePool: sandpool
    namePrefix: sandgnat-static
