//! The token's privileges.

use serde_json::Value;

use super::faults::Call;
use super::guest::Config;
use super::network::property;
use super::reply::Failure;
use super::routes::Request;
use super::state::State;

const PRIVILEGES: [&str; 20] = [
    "Mapping.Use",
    "VM.Config.Network",
    "VM.Console",
    "Datastore.Allocate",
    "Datastore.AllocateTemplate",
    "Datastore.Audit",
    "VM.Config.CDROM",
    "VM.Config.Disk",
    "Datastore.AllocateSpace",
    "Pool.Audit",
    "SDN.Use",
    "Sys.Audit",
    "VM.Allocate",
    "VM.Audit",
    "VM.Clone",
    "VM.Config.Options",
    "VM.GuestAgent.Audit",
    "VM.GuestAgent.Unrestricted",
    "VM.Monitor",
    "VM.PowerMgmt",
];

/// An entry of the access control list, for both the token and its user.
#[derive(Clone, Debug)]
pub struct Grant {
    pub path: String,
    pub privileges: Vec<String>,
    pub propagates: bool,
}

impl State {
    /// Returns whether the access control list gives a privilege on a path. The deepest entries that reach the path
    /// replace those above them. A resource pool's entries add to those of its members.
    pub fn is_granted(&self, path: &str, privilege: &str) -> bool {
        let is_below = |above: &str| path.starts_with(&format!("{}/", above.trim_end_matches('/')));
        let reaching = self.settings.grants.iter().filter(|it| it.path == path || it.propagates && is_below(&it.path));
        let depth = reaching.clone().map(|grant| grant.path.len()).max();
        let pool = path.strip_prefix("/vms/").and_then(|vmid| self.guests.get(&vmid.parse().ok()?)?.pool.as_ref());
        reaching.filter(|grant| Some(grant.path.len()) == depth).any(|it| it.privileges.iter().any(|p| p == privilege))
            || pool.is_some_and(|pool| self.is_granted(&format!("/pool/{pool}"), privilege))
    }

    pub fn may(&self, path: &str, privilege: &str) -> bool {
        let settings = &self.settings;
        let of_other_version = if settings.version < 9 { "VM.GuestAgent" } else { "VM.Monitor" };
        if privilege.starts_with(of_other_version) || settings.denied.iter().any(|p| p == privilege) {
            return false;
        }
        if !settings.grants.is_empty() {
            return self.is_granted(path, privilege);
        }
        let mut parts = path.split('/').filter(|part| !part.is_empty());
        let (root, id) = (parts.next(), parts.next());
        if privilege == "Sys.Audit" {
            let on_nodes = root == Some("nodes");
            return if on_nodes { settings.audit_nodes } else { settings.audit_cluster };
        }
        let Some(pool) = settings.token_pool.as_deref() else { return true };
        match root {
            Some("storage") => {
                privilege == "Datastore.AllocateSpace" || id.is_some_and(|id| settings.image_storages.contains(id))
            }
            Some("sdn") => privilege == "SDN.Use",
            Some("pool") => id == Some(pool),
            Some("vms") => id.and_then(|id| self.guests.get(&id.parse().ok()?)).is_some_and(|g| {
                let is_source = g.template || !g.snapshots.is_empty();
                g.pool.as_deref() == Some(pool) || is_source && matches!(privilege, "VM.Clone" | "VM.Audit")
            }),
            _ => false,
        }
    }

    /// Passes if the token has any one of the privileges.
    pub fn require(&self, path: &str, any_of: &[&str]) -> Result<(), Failure> {
        if any_of.iter().any(|privilege| self.may(path, privilege)) {
            return Ok(());
        }
        Err(forbidden(&format!("{path}, {}", any_of.join("|"))))
    }

    /// Checks the token's privileges for a request.
    /// This comes before any other check, so a 403 does not say whether the VM exists.
    pub fn authorize(&self, request: &Request) -> Result<(), Failure> {
        let vm = format!("/vms/{}", request.vmid);
        let storage = || format!("/storage/{}", request.storage());
        let any_of: &[&str] = match request.call {
            Call::Clone => return self.authorize_clone(&vm, request),
            Call::ClusterStatus => return self.require("/", &["Sys.Audit"]),
            _ if request.is_node_status() => {
                return self.require(&format!("/nodes/{}", request.node), &["Sys.Audit"]);
            }
            Call::Firewall if request.vmid == 0 => return self.require("/", &["Sys.Audit"]),
            Call::VncProxy | Call::VncSocket => &["VM.Console"],
            Call::ReadConfig | Call::ReadPending | Call::Firewall | Call::Status | Call::Feature => &["VM.Audit"],
            Call::WriteConfig => {
                return request.params.names().try_for_each(|name| self.authorize_option(&vm, name, request));
            }
            // Proxmox delays the 403 of an upload, and meanwhile takes the body for the next request.
            Call::Upload if self.may(&storage(), "Datastore.AllocateTemplate") => return Ok(()),
            Call::Upload if request.upload.len() > 1 << 20 => return Err(Failure::Cut),
            Call::Upload => return Err(Failure::Http(400, "bad request".into())),
            Call::ListImages => return self.require(&storage(), &["Datastore.Audit", "Datastore.AllocateSpace"]),
            Call::DeleteImage => return self.require(&storage(), &["Datastore.Allocate"]),
            Call::Start | Call::Stop | Call::Suspend | Call::Resume => &["VM.PowerMgmt"],
            Call::Destroy => &["VM.Allocate"],
            _ if !request.is_for_agent() => return Ok(()),
            _ if self.settings.version < 9 => &["VM.Monitor"],
            Call::Exec | Call::ExecStatus | Call::FileRead | Call::FileWrite => &["VM.GuestAgent.Unrestricted"],
            Call::Freeze => &["VM.GuestAgent.FileSystemMgmt", "VM.GuestAgent.Unrestricted"],
            _ => &["VM.GuestAgent.Audit", "VM.GuestAgent.Unrestricted"],
        };
        self.require(&vm, any_of)
    }

    fn authorize_option(&self, vm: &str, name: &str, request: &Request) -> Result<(), Failure> {
        match name.trim_end_matches(char::is_numeric) {
            "digest" => Ok(()),
            "net" => {
                self.require(vm, &["VM.Config.Network"])?;
                let old = self.guests.get(&request.vmid).and_then(|guest| guest.get(name));
                request.params.get(name).into_iter().chain(old).try_for_each(|card| self.authorize_card(card))
            }
            "virtio" => self.authorize_disk(vm, request.params.get(name).unwrap_or_default()),
            "ide" | "sata" => {
                if let Some((storage, _)) = request.params.get(name).and_then(|drive| drive.split_once(":iso/")) {
                    self.require(
                        &format!("/storage/{storage}"),
                        &["Datastore.AllocateSpace", "Datastore.Audit", "Datastore.Allocate"],
                    )?;
                }
                self.require(vm, &["VM.Config.CDROM"])
            }
            _ => self.require(vm, &["VM.Config.Options"]),
        }
    }

    fn authorize_card(&self, card: &str) -> Result<(), Failure> {
        let Some(bridge) = property(card, "bridge") else { return Ok(()) };
        let tag = property(card, "tag").map(|tag| format!("/{tag}")).unwrap_or_default();
        self.require(&format!("/sdn/zones/localnetwork/{bridge}{tag}"), &["SDN.Use"])
    }

    /// Checks each disk, card and mapping that a clone would inherit.
    pub fn authorize_hardware(&self, config: &Config) -> Result<(), Failure> {
        config.iter().try_for_each(|(key, value)| match key.trim_end_matches(char::is_numeric) {
            "net" => self.authorize_card(value),
            "cpu" if self.settings.version >= 9 => {
                match value.split(',').next().and_then(|it| it.strip_prefix("custom-")) {
                    Some(model) => self.require(&format!("/mapping/cpu/{model}"), &["Mapping.Use"]),
                    None => Ok(()),
                }
            }
            "ide" | "sata" | "scsi" | "virtio" | "efidisk" | "tpmstate" if !value.contains("media=cdrom") => {
                let storage = value.split(':').next().unwrap_or_default();
                self.require(&format!("/storage/{storage}"), &["Datastore.AllocateSpace"])
            }
            _ => Ok(()),
        })
    }

    /// Checks the privileges for a clone. This is an either/or rule, whose refusal names neither path nor privilege.
    fn authorize_clone(&self, source: &str, request: &Request) -> Result<(), Failure> {
        let may_allocate = |root, name| {
            let id = request.params.get(name);
            id.is_some_and(|id| self.may(&format!("/{root}/{id}"), "VM.Allocate"))
        };
        let anywhere = self.may("/vms", "VM.Allocate");
        let allocate = anywhere || may_allocate("vms", "newid") || may_allocate("pool", "pool");
        if allocate && self.may(source, "VM.Clone") {
            return Ok(());
        }
        Err(Failure::Api(403, "Permission check failed".into()))
    }

    pub fn permissions(&self, path: Option<&str>) -> Value {
        let granted = |path: &str| {
            let granted = PRIVILEGES.into_iter().filter(|privilege| self.may(path, privilege));
            Value::from_iter(granted.map(|privilege| (privilege, 1)))
        };
        if let Some(path) = path {
            return Value::from_iter([(path, granted(path))]);
        }
        let roots = ["/", "/access", "/nodes", "/pool", "/sdn", "/storage", "/vms"];
        let mut paths = Vec::from(roots.map(String::from));
        if let Some(pool) = &self.settings.token_pool {
            paths.push(format!("/pool/{pool}"));
            paths.extend(self.guests.keys().map(|vmid| format!("/vms/{vmid}")));
        }
        paths.extend(self.settings.grants.iter().map(|grant| grant.path.clone()));
        paths.retain(|path| PRIVILEGES.iter().any(|privilege| self.may(path, privilege)));
        Value::from_iter(paths.iter().map(|path| (path.as_str(), granted(path))))
    }
}

pub fn forbidden(detail: &str) -> Failure {
    Failure::Api(403, format!("Permission check failed ({detail})"))
}
