//! How long Proxmox's own code took over each call: the medians of a recorded session, with emulated guests on 2 cores.

use std::time::Duration;

use super::faults::Call;
use super::reply::Reply;

pub fn recorded(call: Call, reply: &Reply) -> Duration {
    use Call::*;
    let millis = match call {
        Other | VncSocket => 2,
        ReadPending | Firewall | Nodes => 5,
        ReadConfig | TaskLog => 7,
        NextId | Resources | Feature | ClusterStatus => 10,
        TaskStatus => 13,
        Status => 22,
        WriteConfig | Bridges => 30,
        Clone | Suspend | Resume => 35,
        Start | Stop | ListImages => 45,
        DeleteImage => 57,
        ExecStatus => 63,
        Upload => 66,
        // The first two were not recorded, and have the time of another question that starts no program.
        FileSystems | Freeze | Destroy => 89,
        VncProxy => 97,
        Exec => 124,
        FileWrite => 137,
        AgentPing => 248,
        AgentInterfaces => 735,
        // A short file took 305 ms, and a mebibyte 1130 ms.
        FileRead => 305 + ((reply.as_ref().ok().and_then(|read| read["bytes-read"].as_u64()).unwrap_or(0) * 825) >> 20),
    };
    Duration::from_millis(millis)
}
