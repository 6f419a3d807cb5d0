//! The network part of a report: whom a sample tried to reach. A sample chose every name in it.

use crate::model::text::abridged;
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Debug)]
pub struct Network {
    dns: Vec<Lookup>,
    http: Vec<Request>,
    tls: Vec<Handshake>,
    connections: Vec<Connection>,
}

#[derive(Deserialize, Debug)]
struct Lookup {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    count: u64,
}

#[derive(Deserialize, Debug)]
struct Request {
    method: String,
    host: Option<String>,
    path: String,
    address: String,
    port: u16,
    tls: bool,
    count: u64,
}

#[derive(Deserialize, Debug)]
#[serde(rename_all = "camelCase")]
struct Handshake {
    server_name: Option<String>,
    address: String,
    port: u16,
    count: u64,
}

#[derive(Deserialize, Debug)]
struct Connection {
    protocol: String,
    address: String,
    port: Option<u16>,
    count: u64,
}

/// One thing that a sample asked for, and how often.
#[derive(Serialize, Clone)]
pub struct Contact {
    /// `dns`, `http`, `tls`, or the protocol of any other connection.
    pub kind: String,
    pub target: String,
    pub count: u64,
}

impl Contact {
    /// Returns the kind, the count and the target, as cells of a table.
    pub fn cells(&self) -> [String; 3] {
        [abridged(&self.kind, 12), self.count.to_string(), self.target.clone()]
    }
}

impl Network {
    pub fn contacts(&self) -> Vec<Contact> {
        let contact = |kind: &str, target, count| Contact { kind: kind.into(), target, count };
        let lookups = self.dns.iter().map(|it| contact("dns", format!("{} {}", it.kind, it.name), it.count));
        let requests = self.http.iter().map(|it| contact("http", format!("{} {}", it.method, it.url()), it.count));
        let handshakes = self.tls.iter().map(|it| {
            contact("tls", format!("{}:{}", it.server_name.as_ref().unwrap_or(&it.address), it.port), it.count)
        });
        let others = self.connections.iter().map(|it| {
            contact(&it.protocol, it.port.map_or(it.address.clone(), |port| format!("{}:{port}", it.address)), it.count)
        });
        lookups.chain(requests).chain(handshakes).chain(others).collect()
    }
}

impl Request {
    fn url(&self) -> String {
        let scheme = if self.tls { "https" } else { "http" };
        match self.host.as_ref().filter(|host| !host.is_empty()) {
            // A request that is meant for a proxy names the whole of its target.
            _ if !self.path.starts_with('/') => self.path.clone(),
            Some(host) => format!("{scheme}://{host}{}", self.path),
            None => format!("{scheme}://{}:{}{}", self.address, self.port, self.path),
        }
    }
}
