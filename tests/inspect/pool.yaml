# Template 9003 is the tools image. Inspect's checks of permissions need a user who is not root.
apiVersion: sandpool.dev/v1alpha1
kind: VmPool
metadata:
  name: inspect
spec:
  guestType: linux
  vmidRange: {min: 9400, max: 9401}
  template: {vmid: 9003}
  proxmox: {resourcePool: sandpool}
  readiness: {until: GuestAgent}
  guest: {shell: Posix, user: lab}
  isolation:
    private: {bridge: vmbr8}
