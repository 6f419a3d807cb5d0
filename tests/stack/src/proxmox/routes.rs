//! The endpoints: their paths, parameters and handlers.

use axum::body::Bytes;
use axum::http::{header, request::Parts};

use super::faults::Call;
use super::params::{Kind, Params, Schema, unescape};
use super::reply::{Failure, Reply};
use super::state::Cluster;
use super::{agent, clone, discs, display, vm};

pub struct Request {
    pub call: Call,
    /// The node in the path, or else the one that was asked.
    pub node: String,
    /// The node that was asked.
    pub via: String,
    /// The vmid in the path, or 0.
    pub vmid: u32,
    /// The vmid that faults and observers go by.
    pub subject: Option<u32>,
    pub params: Params,
    pub upload: Bytes,
    /// Whether the request has met a fault already, in which case its task gets none.
    pub faulted: bool,
    path: Vec<String>,
}

impl Request {
    pub fn parse(cluster: &Cluster, via: &str, head: &Parts, body: &Bytes) -> Result<Self, Failure> {
        let Some(tail) = head.uri.path().strip_prefix("/api2/json/") else {
            return Err(Failure::Http(500, format!("no such file '{}'", head.uri.path())));
        };
        let content_type = head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let (params, upload) = match content_type.filter(|kind| kind.starts_with("multipart/form-data")) {
            Some(kind) => discs::parse_upload(kind, body).ok_or(Failure::Http(501, "upload failed".into()))?,
            None => (Params::decode(head, body)?, Bytes::new()),
        };
        let path: Vec<_> = tail.split('/').filter(|s| !s.is_empty()).map(unescape).collect();
        let parts: Vec<_> = path.iter().map(String::as_str).collect();
        let call = route(head.method.as_str(), &parts)
            .ok_or_else(|| Failure::Api(501, format!("Method '{} /{tail}' not implemented", head.method)))?;
        let vmid = match parts[..] {
            ["nodes", _, "qemu", vmid, ..] => match Kind::Vmid.problem(vmid) {
                Some(problem) => return Err(Failure::parameter("vmid", problem)),
                None => vmid.parse().ok(),
            },
            _ => None,
        };
        let subject = match call {
            Call::Clone => params.number("newid"),
            Call::NextId => params.number("vmid"),
            Call::TaskStatus | Call::TaskLog => cluster.state().tasks.subject(parts[3]),
            _ => vmid,
        };
        let node = if let ["nodes", node, ..] = parts[..] { node } else { via }.into();
        Ok(Self { call, node, via: via.into(), vmid: vmid.unwrap_or(0), subject, params, upload, faulted: false, path })
    }

    pub fn is_for_agent(&self) -> bool {
        use Call::*;
        matches!(
            self.call,
            AgentPing | AgentInterfaces | FileSystems | Freeze | Exec | ExecStatus | FileRead | FileWrite
        )
    }

    pub fn storage(&self) -> &str {
        &self.path[3]
    }

    pub fn is_node_status(&self) -> bool {
        self.call == Call::Nodes && self.path.len() > 1
    }

    pub fn needs_worker(&self) -> bool {
        use Call::*;
        !matches!(
            self.call,
            ReadConfig | ReadPending | Firewall | Bridges | VncSocket | NextId | Resources | Nodes | Other
        )
    }

    pub async fn run(&self, cluster: &Cluster) -> Reply {
        let params = &self.params;
        params.validate(self.schema())?;
        match self.call {
            Call::Clone => clone::begin(cluster, self),
            Call::ReadConfig => vm::read_config(cluster, self),
            Call::WriteConfig => vm::write_config(cluster, self).await,
            Call::ReadPending => vm::read_pending(cluster, self),
            Call::Firewall => cluster.state().firewall_options(self),
            Call::Bridges => Ok(cluster.state().bridges()),
            Call::VncProxy => display::open_proxy(cluster, self).await,
            Call::VncSocket => display::redeem_ticket(cluster, self),
            Call::Start => vm::start(cluster, self),
            Call::Stop => vm::stop(cluster, self),
            Call::Suspend => vm::set_paused(cluster, self, true),
            Call::Resume => vm::set_paused(cluster, self, false),
            Call::Feature => clone::feature(cluster, self),
            Call::Destroy => vm::destroy(cluster, self),
            Call::Status => cluster.state().vm_status(&self.node, self.vmid),
            Call::TaskStatus => cluster.state().tasks.status(&self.node, &self.path[3]),
            Call::TaskLog => cluster.state().tasks.log(&self.node, &self.path[3], params),
            Call::NextId => cluster.state().next_id(params.number("vmid")),
            Call::Resources => Ok(cluster.state().resources(params.get("type"))),
            Call::Nodes if self.is_node_status() => Ok(cluster.state().node_status(&self.node)),
            Call::Nodes => Ok(cluster.state().resources(Some("node"))),
            Call::ClusterStatus => Ok(cluster.state().cluster_status(&self.node)),
            Call::AgentPing => agent::query(cluster, self, "ping").await,
            Call::AgentInterfaces => agent::query(cluster, self, "network-get-interfaces").await,
            Call::FileSystems => agent::query(cluster, self, "get-fsinfo").await,
            Call::Freeze => agent::query(cluster, self, "fsfreeze-freeze").await,
            Call::Exec => agent::exec(cluster, self).await,
            Call::ExecStatus => agent::exec_status(cluster, self).await,
            Call::FileRead => agent::file_read(cluster, self).await,
            Call::FileWrite => agent::file_write(cluster, self).await,
            Call::Upload => discs::upload(cluster, self, self.storage()),
            Call::ListImages => cluster.state().list_images(self.storage()),
            Call::DeleteImage => discs::delete(cluster, self, self.storage(), self.path[5].clone()),
            Call::Other if self.path[0] == "version" => Ok(cluster.state().version()),
            Call::Other => Ok(cluster.state().permissions(params.get("path"))),
        }
    }

    fn schema(&self) -> Schema {
        use Kind::*;
        const ANY: Kind = Text(usize::MAX);
        match self.call {
            Call::Clone => &[
                ("newid", Vmid),
                ("name", DnsName),
                ("description", ANY),
                ("pool", ANY),
                ("target", DnsName),
                ("full", Bool),
                ("snapname", Text(40)),
                ("storage", ANY),
                ("format", OneOf(&["raw", "qcow2", "vmdk"])),
                ("bwlimit", Integer),
            ],
            Call::Feature => &[("feature", OneOf(&["snapshot", "clone", "copy"])), ("snapname", Text(40))],
            Call::ReadConfig => &[("current", Bool), ("snapshot", Text(40))],
            Call::WriteConfig => &[
                ("description", Text(8192)),
                ("protection", Bool),
                ("onboot", Bool),
                ("tags", ANY),
                ("ideN", ANY),
                ("netN", ANY),
                ("sataN", ANY),
                ("virtioN", ANY),
                ("delete", ANY),
                ("digest", Text(40)),
                ("skiplock", RootOnly),
            ],
            Call::Start => &[("timeout", Integer), ("skiplock", RootOnly)],
            Call::Stop => &[("timeout", Integer), ("overrule-shutdown", Bool), ("skiplock", RootOnly)],
            Call::Destroy => &[("purge", Bool), ("destroy-unreferenced-disks", Bool), ("skiplock", RootOnly)],
            Call::Bridges => &[("type", OneOf(&["any_bridge"]))],
            Call::VncProxy => &[("websocket", Bool), ("generate-password", Bool)],
            Call::VncSocket => &[("port", Integer), ("vncticket", Text(512))],
            Call::TaskLog => &[("start", Integer), ("limit", Integer)],
            Call::NextId => &[("vmid", Vmid)],
            Call::Resources => &[("type", OneOf(&["vm", "storage", "node", "sdn"]))],
            Call::Exec => &[("command", List), ("input-data", Text(65536))],
            Call::FileRead => &[("file", ANY), ("offset", Integer), ("count", Integer)],
            Call::FileWrite => &[("file", ANY), ("content", Text(60 << 10)), ("encode", Bool)],
            Call::Upload => &[
                ("content", OneOf(&["iso"])),
                ("checksum-algorithm", OneOf(&["sha256"])),
                ("checksum", ANY),
                ("filename", Text(255)),
            ],
            Call::ListImages => &[("content", OneOf(&["iso"]))],
            Call::ExecStatus => &[("pid", Integer)],
            Call::Other if self.path[0] == "access" => &[("path", ANY)],
            _ => &[],
        }
    }
}

fn route(method: &str, path: &[&str]) -> Option<Call> {
    Some(match (method, path) {
        ("GET", ["version"] | ["access", "permissions"]) => Call::Other,
        ("GET", ["nodes"] | ["nodes", _, "status"]) => Call::Nodes,
        ("GET", ["cluster", "status"]) => Call::ClusterStatus,
        ("GET", ["cluster", "resources"]) => Call::Resources,
        ("GET", ["cluster", "firewall", "options"]) => Call::Firewall,
        ("GET", ["nodes", _, "network"]) => Call::Bridges,
        ("GET", ["cluster", "nextid"]) => Call::NextId,
        ("GET", ["nodes", _, "tasks", _, "status"]) => Call::TaskStatus,
        ("GET", ["nodes", _, "tasks", _, "log"]) => Call::TaskLog,
        ("POST", ["nodes", _, "storage", _, "upload"]) => Call::Upload,
        ("GET", ["nodes", _, "storage", _, "content"]) => Call::ListImages,
        ("DELETE", ["nodes", _, "storage", _, "content", _]) => Call::DeleteImage,
        (_, ["nodes", _, "qemu", _, rest @ ..]) => match (method, rest) {
            ("DELETE", []) => Call::Destroy,
            ("POST", ["clone"]) => Call::Clone,
            ("GET", ["config"]) => Call::ReadConfig,
            ("PUT", ["config"]) => Call::WriteConfig,
            ("GET", ["status", "current"]) => Call::Status,
            ("POST", ["status", "start"]) => Call::Start,
            ("POST", ["status", "stop"]) => Call::Stop,
            ("POST", ["status", "suspend"]) => Call::Suspend,
            ("POST", ["status", "resume"]) => Call::Resume,
            ("GET", ["pending"]) => Call::ReadPending,
            ("GET", ["firewall", "options"]) => Call::Firewall,
            ("POST", ["vncproxy"]) => Call::VncProxy,
            ("GET", ["vncwebsocket"]) => Call::VncSocket,
            ("GET", ["feature"]) => Call::Feature,
            ("POST", ["agent", "ping"]) => Call::AgentPing,
            ("GET", ["agent", "network-get-interfaces"]) => Call::AgentInterfaces,
            ("GET", ["agent", "get-fsinfo"]) => Call::FileSystems,
            ("POST", ["agent", "fsfreeze-freeze"]) => Call::Freeze,
            ("GET", ["agent", "file-read"]) => Call::FileRead,
            ("POST", ["agent", "file-write"]) => Call::FileWrite,
            ("POST", ["agent", "exec"]) => Call::Exec,
            ("GET", ["agent", "exec-status"]) => Call::ExecStatus,
            _ => return None,
        },
        _ => return None,
    })
}
