# Ranges start a hundred apart, so that either pool can grow without the other moving.
apiVersion: sandpool.dev/v1alpha1
kind: VmPool
metadata: {name: windows}
spec:
  guestType: windows
  vmidRange: {min: 9100, max: 9107}
  proxmox: {resourcePool: sandpool}
  isolation:
    private: {bridge: vmbr8}
  # To roll out a new template, commit its vmid here. Delete the old one once status.outdated is 0.
  template: {vmid: 9000}
  readiness: {until: GuestAgent}
---
apiVersion: sandpool.dev/v1alpha1
kind: VmPool
metadata: {name: linux}
spec:
  guestType: linux
  vmidRange: {min: 9200, max: 9207}
  proxmox: {resourcePool: sandpool}
  isolation:
    private: {bridge: vmbr8}
  template: {vmid: 9001}
  readiness: {until: GuestAgent}
