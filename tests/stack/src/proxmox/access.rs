//! The token's privileges.

use serde_json::Value;

use super::faults::Call;
use super::reply::Failure;
use super::routes::Request;
use super::state::State;

const PRIVILEGES: [&str; 18] = [
    "VM.Config.Network",
    "VM.Console",
    "Datastore.Allocate",
    "Datastore.AllocateTemplate",
    "Datastore.Audit",
    "VM.Config.CDROM",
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

impl State {
    pub fn may(&self, path: &str, privilege: &str) -> bool {
        let settings = &self.settings;
        let of_other_version = if settings.version < 9 { "VM.GuestAgent" } else { "VM.Monitor" };
        if privilege.starts_with(of_other_version) || settings.denied.iter().any(|p| p == privilege) {
            return false;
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

    /// Comes before any other check, so a 403 does not say whether the VM exists.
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
            Call::Upload => return self.require(&storage(), &["Datastore.AllocateTemplate"]),
            Call::ListImages => return self.require(&storage(), &["Datastore.Audit", "Datastore.AllocateSpace"]),
            Call::DeleteImage => return self.require(&storage(), &["Datastore.Allocate"]),
            Call::Start | Call::Stop | Call::Suspend | Call::Resume => &["VM.PowerMgmt"],
            Call::Destroy => &["VM.Allocate"],
            _ if !request.is_for_agent() => return Ok(()),
            _ if self.settings.version < 9 => &["VM.Monitor"],
            Call::Exec | Call::ExecStatus | Call::FileRead | Call::FileWrite => &["VM.GuestAgent.Unrestricted"],
            _ => &["VM.GuestAgent.Audit", "VM.GuestAgent.Unrestricted"],
        };
        self.require(&vm, any_of)
    }

    fn authorize_option(&self, vm: &str, name: &str, request: &Request) -> Result<(), Failure> {
        match name.trim_end_matches(char::is_numeric) {
            "digest" => Ok(()),
            "net" => {
                self.require(vm, &["VM.Config.Network"]).and(self.require("/sdn/zones/localnetwork", &["SDN.Use"]))
            }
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

    /// An either/or rule, whose refusal names neither path nor privilege.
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
        let held = |path: &str| {
            let held = PRIVILEGES.into_iter().filter(|privilege| self.may(path, privilege));
            Value::from_iter(held.map(|privilege| (privilege, 1)))
        };
        if let Some(path) = path {
            return Value::from_iter([(path, held(path))]);
        }
        let roots = ["/", "/access", "/nodes", "/pool", "/sdn", "/storage", "/vms"];
        let mut paths = Vec::from(roots.map(String::from));
        if let Some(pool) = &self.settings.token_pool {
            paths.push(format!("/pool/{pool}"));
            paths.extend(self.guests.keys().map(|vmid| format!("/vms/{vmid}")));
        }
        paths.retain(|path| PRIVILEGES.iter().any(|privilege| self.may(path, privilege)));
        Value::from_iter(paths.iter().map(|path| (path.as_str(), held(path))))
    }
}

pub fn forbidden(detail: &str) -> Failure {
    Failure::Api(403, format!("Permission check failed ({detail})"))
}
