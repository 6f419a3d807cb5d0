//! The marker, which proves that a VM is ours. VMs outlive releases, so its form can only gain fields.

use std::fmt;
use uuid::Uuid;

/// One line of a VM's description.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marker {
    pub installation: Uuid,
    pub vmid: i32,
    /// A random id, which is new for each clone call.
    pub token: Uuid,
    /// The stamp, which names the job. It is added before the hand-over, so that a restored database cannot take the VM
    /// for unused.
    pub job: Option<String>,
    /// A count that is raised before each try to send the command, so that a restored database cannot take it for unsent.
    pub command: i32,
    /// The vmid and the token of each VM that may have this one's disks. Each is added before it gets them, so that this
    /// VM outlasts it whatever the database knows.
    pub readers: Vec<(i32, Uuid)>,
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sandpool installation={} vmid={} token={}", self.installation, self.vmid, self.token)?;
        self.job.iter().try_for_each(|job| write!(f, " job={job}"))?;
        if self.command > 0 {
            write!(f, " command={}", self.command)?;
        }
        self.readers.iter().try_for_each(|(vmid, token)| write!(f, " reader={vmid}:{token}"))
    }
}

impl Marker {
    /// Finds the marker in a VM's description, where a person may have added notes on other lines.
    pub fn find(description: &str) -> Option<Self> {
        description.lines().find_map(|line| {
            let fields = line.trim().strip_prefix("sandpool ")?;
            let field = |key| fields.split_whitespace().find_map(|field| field.strip_prefix(key)?.strip_prefix('='));
            let reader = |field: &str| {
                let (vmid, token) = field.strip_prefix("reader=")?.split_once(':')?;
                vmid.parse().ok().zip(token.parse().ok())
            };
            Some(Self {
                installation: field("installation")?.parse().ok()?,
                vmid: field("vmid")?.parse().ok()?,
                token: field("token")?.parse().ok()?,
                job: field("job").map(Into::into),
                command: field("command").and_then(|tries| tries.parse().ok()).unwrap_or(0).max(0),
                readers: fields.split_whitespace().filter_map(reader).collect(),
            })
        })
    }
}
