//! A simulated Proxmox VE cluster, served over HTTPS on loopback.
//!
//! It keeps the real API's awkward habits: work runs in tasks that fail after the reply, the
//! inventory lags, and privileges are checked before existence. It also keeps a [record] of what
//! was done to each guest, so that tests need not trust the controller's own account.
//!
//! Guests are instant unless their template [runs](Runs) something.
//!
//! [record]: Proxmox::record

mod access;
mod agent;
mod clone;
mod discs;
mod disks;
mod display;
mod faults;
mod files;
mod guest;
mod http;
mod imitation;
mod inventory;
mod listener;
mod machines;
mod network;
mod pace;
mod params;
mod person;
mod qemu;
mod reply;
mod routes;
mod settings;
mod state;
mod storage;
mod switch;
mod tasks;
#[cfg(test)]
mod tests;
mod vm;

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use axum_server::tls_rustls::RustlsConfig;

pub use access::Grant;
pub use discs::Disc;
pub use display::Screen;
pub use faults::{Call, Fault, Moment, Observer, Verdict};
pub use guest::{Action, Actor, Entry, Guest, Runs};
pub use http::Asked;
pub use listener::without_http2;
use listener::{Authority, Listener};
pub use machines::Host;
pub use qemu::has_kvm;
pub(crate) use qemu::image;
pub use settings::Settings;
use state::{Cluster, State};
pub use storage::Outage;

/// The id of the only API token that the simulator accepts.
pub const TOKEN_ID: &str = "sandpool@pve!controller";
/// The secret of the token [`TOKEN_ID`].
pub const TOKEN_SECRET: &str = "5a1d9001-0000-4000-8000-000000000000";

/// A handle to the cluster. Its listeners close when the last handle is dropped.
#[derive(Clone)]
pub struct Proxmox {
    cluster: Cluster,
    authority: Arc<Authority>,
    listeners: Arc<Mutex<Vec<Listener>>>,
}

impl Proxmox {
    pub const TOKEN_ID: &str = TOKEN_ID;
    pub const TOKEN_SECRET: &str = TOKEN_SECRET;

    /// Starts a cluster of these nodes, each with its memory in MiB, on the current runtime.
    pub async fn start(nodes: &[(&str, u64)]) -> Result<Self> {
        ensure!(!nodes.is_empty(), "a cluster needs at least one node");
        let proxmox =
            Self { cluster: Cluster::new(nodes), authority: Arc::new(Authority::new()?), listeners: Arc::default() };
        for (node, _) in nodes {
            proxmox.listen(node, (Ipv4Addr::LOCALHOST, 0).into()).await?;
        }
        Ok(proxmox)
    }

    /// Serves the first node on one more loopback address.
    pub async fn listen_on(&self, addr: SocketAddr) -> Result<()> {
        ensure!(addr.ip().is_loopback(), "{addr} is not a loopback address");
        let node = self.listeners()[0].node.clone();
        self.listen(&node, addr).await
    }

    /// The first node's URL, without a path.
    pub fn url(&self) -> String {
        self.listeners()[0].url()
    }

    /// A node's URL, without a path. Panics if there is no such node.
    pub fn url_of(&self, node: &str) -> String {
        let url = self.listeners().iter().find(|l| l.node == node).map(Listener::url);
        url.unwrap_or_else(|| panic!("no node named {node}"))
    }

    /// The certificate of the authority that signed every listener's.
    pub fn ca_pem(&self) -> String {
        self.authority.pem()
    }

    /// Has every node present this certificate from now on.
    pub async fn present(&self, certificate_pem: &str, key_pem: &str) -> Result<()> {
        let tls = RustlsConfig::from_pem(certificate_pem.into(), key_pem.into()).await?;
        let tls = without_http2(&tls).get_inner();
        self.listeners().iter().for_each(|listener| listener.tls.reload_from_config(tls.clone()));
        Ok(())
    }

    /// Sets the folder and process group in which guests run QEMU or this machine's programs.
    pub fn run_guests_on(&self, host: Host) {
        self.state().machines.host = Some(host);
    }

    /// Returns what a real guest has written to its serial port, even if the guest is gone.
    pub fn serial_output(&self, instance: u64) -> String {
        let host = self.state().machines.host.clone().expect("real guests need a stack");
        let written = std::fs::read(host.dir.join(format!("vm-{instance}/serial")));
        String::from_utf8_lossy(&written.unwrap_or_default()).into_owned()
    }

    /// How many bytes of packets have passed a real guest's card.
    pub fn traffic(&self, instance: u64) -> u64 {
        let host = self.state().machines.host.clone().expect("real guests need a stack");
        host.dir.join(format!("vm-{instance}/packets")).metadata().map_or(0, |file| file.len())
    }

    /// How many of the frames that have passed a real guest's card came from another card.
    pub fn frames_from_others(&self, guest: &Guest) -> usize {
        let host = self.state().machines.host.clone().expect("real guests need a stack");
        let capture = std::fs::read(host.dir.join(format!("vm-{}/packets", guest.instance))).unwrap_or_default();
        // A capture has a header of 24 bytes, and each frame one of 16, in which its length is the third number.
        let (mut rest, mut count) = (capture.get(24..).unwrap_or_default(), 0);
        while let Some((header, after)) = rest.split_first_chunk::<16>() {
            let length = u32::from_ne_bytes([header[8], header[9], header[10], header[11]]);
            let Some((frame, after)) = after.split_at_checked(length as usize) else { break };
            let sender = Vec::from_iter(frame.iter().skip(6).take(6).map(|byte| format!("{byte:02X}"))).join(":");
            (rest, count) = (after, count + usize::from(sender != guest.mac()));
        }
        count
    }

    /// Moves the card of every template to the VLAN-aware bridge, as a private network needs.
    pub fn park_templates(&self) {
        for template in self.guests().into_iter().filter(|guest| guest.template).map(Guest::parked) {
            self.set_config(template.vmid, "net0", template.get("net0"));
        }
    }

    /// Changes the settings. Tasks already under way keep their times.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.state().settings);
        self.sync_listeners();
    }

    /// Cuts a node off, or brings it back with its guests stopped.
    pub fn set_node_up(&self, node: &str, up: bool) {
        self.state().set_node_up(node, up);
        self.sync_listeners();
    }

    pub fn guest(&self, vmid: u32) -> Option<Guest> {
        self.state().guests.get(&vmid).cloned()
    }

    /// Every guest, in vmid order.
    pub fn guests(&self) -> Vec<Guest> {
        self.state().guests.values().cloned().collect()
    }

    /// The guests that the API made, unfinished ones included.
    pub fn clones(&self) -> Vec<Guest> {
        let state = self.state();
        let clones = state.guests.values().filter(|g| g.made_by == Actor::Api);
        clones.cloned().collect()
    }

    /// The ISO images that are on any storage, by volume.
    pub fn images(&self) -> Vec<String> {
        self.state().images.keys().cloned().collect()
    }

    /// How many bodies of refused uploads lie in the nodes' temporary folders. Nothing removes them.
    pub fn abandoned_uploads(&self) -> usize {
        self.state().abandoned_uploads
    }

    /// All that has happened to guests, oldest first.
    pub fn record(&self) -> Vec<Entry> {
        self.state().record.clone()
    }

    /// How many requests have arrived, refused ones included.
    pub fn requests(&self) -> u64 {
        self.state().calls.values().sum()
    }

    /// How many requests of one kind have arrived.
    pub fn calls(&self, call: Call) -> u64 {
        self.state().calls.get(&call).copied().unwrap_or(0)
    }

    /// For how long each kind of request has occupied the API workers of all nodes.
    pub fn worker_time(&self) -> HashMap<Call, Duration> {
        self.state().worker_time.clone()
    }

    /// Runs `work`. Returns its result, and the requests that arrived meanwhile.
    pub async fn transcribe<T>(&self, work: impl Future<Output = T>) -> (T, Vec<Asked>) {
        self.state().transcript = Some(Vec::new());
        let result = work.await;
        (result, self.state().transcript.take().unwrap_or_default())
    }

    /// The most agent calls that occupied or awaited one of a node's workers at once.
    pub fn peak_agent_calls(&self, node: &str) -> usize {
        self.state().node(node).agent_calls.peak
    }

    /// The most memory, in MiB, that a node's running guests had at once.
    pub fn peak_memory(&self, node: &str) -> u64 {
        self.state().node(node).memory_used.peak
    }

    /// The most clone and destroy tasks that ran at once.
    pub fn peak_operations(&self) -> usize {
        self.state().operations.peak
    }

    /// Makes the next `times` such calls go wrong, after any faults already queued for them.
    pub fn inject(&self, call: Call, fault: Fault, times: usize) {
        self.state().faults.push(call, None, fault, times);
    }

    /// Like [`inject`](Self::inject), for one vmid. A clone and its task go by the new vmid.
    pub fn inject_on(&self, call: Call, vmid: u32, fault: Fault, times: usize) {
        self.state().faults.push(call, Some(vmid), fault, times);
    }

    pub fn clear_faults(&self) {
        self.state().faults.clear();
    }

    pub fn faults_fired(&self) -> u64 {
        self.state().faults.fired.len() as u64
    }

    /// When each fault struck, at which call, and for which vmid.
    pub fn fault_record(&self) -> Vec<(jiff::Timestamp, Call, Option<u32>)> {
        self.state().faults.fired.clone()
    }

    /// Makes a node leave every such call unanswered, until [`end_hangs`](Self::end_hangs).
    pub fn hang(&self, call: Call, node: &str) {
        self.state().faults.hanging.push((call, node.into()));
    }

    pub fn end_hangs(&self) {
        self.state().faults.hanging.clear();
    }

    /// Calls `observer` before and after each request is acted on. It may use the simulator,
    /// but a handle that it owns keeps the listeners open until the observer is unset.
    pub fn set_observer(&self, observer: Option<Observer>) {
        let _dropped_unlocked = std::mem::replace(&mut self.state().observer, observer);
    }

    async fn listen(&self, node: &str, addr: SocketAddr) -> Result<()> {
        let mut listener = Listener::new(node, addr, &self.authority).await?;
        let mut listeners = self.listeners();
        let reachable = self.state().reachable(node);
        listener.set_open(reachable, &self.cluster)?;
        listeners.push(listener);
        Ok(())
    }

    fn sync_listeners(&self) {
        for listener in self.listeners().iter_mut() {
            let reachable = self.state().reachable(&listener.node);
            let result = listener.set_open(reachable, &self.cluster);
            result.expect("a reserved port can be listened on again");
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.cluster.state()
    }

    fn listeners(&self) -> MutexGuard<'_, Vec<Listener>> {
        self.listeners.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
