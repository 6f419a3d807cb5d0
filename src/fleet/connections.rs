//! A Proxmox client for each set of credentials, however many Secrets and pools have it.

use crate::kubernetes::call;
use crate::proxmox::cluster::Inventory;
use crate::proxmox::{Client, Credentials, Supervisor};
use crate::store::pools::Pool;
use crate::sync::lock;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The reason why a Secret gives no connection.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error(
        "Secret \"{name}\" is missing from namespace \"{namespace}\"; create it: kubectl -n {namespace} create secret \
         generic {name} --from-literal=url=... --from-literal=tokenId=... --from-literal=tokenSecret=..."
    )]
    Missing { name: String, namespace: String },
    #[error("Secret \"{name}\" cannot be used: {fault}")]
    Invalid { name: String, fault: String },
    #[error("cannot read the Secret: {0}")]
    Unread(anyhow::Error),
}

pub struct Connection {
    pub client: Client,
    credentials: Credentials,
    inventory: Mutex<Option<Arc<Inventory>>>,
    /// The guests outside every pool that the sweep has found not to be ours.
    pub foreign_vmids: Mutex<HashSet<i32>>,
    /// The pools that have been swept at least once.
    pub swept: Mutex<HashSet<uuid::Uuid>>,
    /// The bridges whose VLANs the census has read, each with its node, and the lock under which it does so.
    pub counted: Mutex<HashSet<(String, String)>>,
    pub counting: tokio::sync::Mutex<()>,
}

impl Connection {
    /// Returns the nodes that are up, and on which the census has yet to read this bridge.
    pub fn uncounted_nodes<'a>(&self, bridge: &str, inventory: &'a Inventory) -> Vec<&'a str> {
        let counted = lock(&self.counted);
        let up = inventory.nodes.keys().filter(|node| !inventory.is_down(node));
        up.filter(|node| !counted.contains(&(bridge.into(), (*node).clone()))).map(String::as_str).collect()
    }

    /// Remembers an inventory, unless a newer one is known.
    pub fn note_inventory(&self, inventory: Arc<Inventory>) {
        let mut latest = lock(&self.inventory);
        if latest.as_ref().is_none_or(|known| known.read_at < inventory.read_at) {
            *latest = Some(inventory);
        }
    }
}

/// Each Secret as this process last read it. This outlives a term, so that a term that begins while Kubernetes is down
/// can still destroy VMs.
pub type LastRead = Arc<Mutex<HashMap<String, Secret>>>;

pub struct Connections {
    secrets: Api<Secret>,
    last_read: LastRead,
    namespace: String,
    lifetime: Duration,
    supervisor: Arc<dyn Supervisor>,
    known: Mutex<HashMap<String, (Instant, Arc<Connection>)>>,
    /// This lock lets the first of the surveys that want a Secret read again do that for all.
    rereading: tokio::sync::Mutex<()>,
}

impl Connections {
    /// Makes an empty set of connections. Each Secret in `namespace` is read again once `lifetime` has passed.
    pub fn new(
        kube: kube::Client,
        namespace: &str,
        lifetime: Duration,
        supervisor: Arc<dyn Supervisor>,
        last_read: LastRead,
    ) -> Self {
        let secrets = Api::namespaced(kube, namespace);
        Self {
            secrets,
            last_read,
            namespace: namespace.into(),
            lifetime,
            supervisor,
            known: Mutex::default(),
            rereading: Default::default(),
        }
    }

    /// Returns the latest inventory that has been seen with this Secret, and its age. It makes no call.
    pub fn inventory(&self, secret: &str) -> Option<(Arc<Inventory>, Duration)> {
        let (_, connection) = lock(&self.known).get(secret)?.clone();
        let inventory = lock(&connection.inventory).clone()?;
        inventory.read_at.map(|at| (inventory, at.elapsed()))
    }

    /// Returns whether the database knows every VLAN that is in use where a new VM of this pool could meet it.
    pub fn is_counted(&self, pool: &Pool, inventory: &Inventory) -> bool {
        let Some(network) = pool.private_network() else { return true };
        let matters = |node: &str| network.spans_nodes || pool.recipe.sources.iter().any(|source| source.node == node);
        let known = lock(&self.known);
        let connection = known.get(&pool.recipe.secret).map(|(_, connection)| connection);
        connection
            .is_some_and(|connection| !connection.uncounted_nodes(&network.bridge, inventory).into_iter().any(matters))
    }

    pub async fn get(&self, secret: &str) -> Result<Arc<Connection>, Unusable> {
        self.known_or_reloaded(secret, |read_at| read_at.elapsed() < self.lifetime).await
    }

    /// Returns the connection for the Secret as it was at `since` or later.
    pub async fn get_since(&self, secret: &str, since: Instant) -> Result<Arc<Connection>, Unusable> {
        let _guard = self.rereading.lock().await;
        self.known_or_reloaded(secret, |read_at| read_at >= since).await
    }

    async fn known_or_reloaded(
        &self,
        secret: &str,
        is_fresh: impl Fn(Instant) -> bool,
    ) -> Result<Arc<Connection>, Unusable> {
        let known = lock(&self.known).get(secret).filter(|(at, _)| is_fresh(*at)).cloned();
        match known {
            Some((_, connection)) => Ok(connection),
            None => self.reload(secret).await,
        }
    }

    /// Reads the Secret again. While Kubernetes cannot be asked, the Secret's last content stays in use.
    async fn reload(&self, name: &str) -> Result<Arc<Connection>, Unusable> {
        let secret = call(self.secrets.get_opt(name)).await;
        let mut known = lock(&self.known);
        let current = known.remove(name).map(|(_, connection)| connection);
        let mut last_read = lock(&self.last_read);
        let earlier = last_read.remove(name);
        let secret = match secret {
            Ok(Some(secret)) => secret,
            Ok(None) => return Err(Unusable::Missing { name: name.into(), namespace: self.namespace.clone() }),
            Err(error) => earlier.ok_or(Unusable::Unread(error))?,
        };
        last_read.insert(name.into(), secret.clone());
        let in_use = current.iter().chain(known.values().map(|(_, connection)| connection));
        let connection = self.open(secret, in_use).map_err(|fault| Unusable::Invalid { name: name.into(), fault })?;
        known.insert(name.into(), (Instant::now(), connection.clone()));
        Ok(connection)
    }

    fn open<'a>(
        &self,
        secret: Secret,
        mut in_use: impl Iterator<Item = &'a Arc<Connection>>,
    ) -> Result<Arc<Connection>, String> {
        let credentials = credentials(&secret)?;
        if let Some(same) = in_use.find(|connection| connection.credentials == credentials) {
            return Ok(same.clone());
        }
        let client = Client::new(&credentials, self.supervisor.clone())?;
        Ok(Arc::new(Connection {
            client,
            credentials,
            inventory: Default::default(),
            foreign_vmids: Mutex::default(),
            swept: Mutex::default(),
            counted: Mutex::default(),
            counting: Default::default(),
        }))
    }
}

pub fn credentials(secret: &Secret) -> Result<Credentials, String> {
    Credentials::parse(|key| Some(String::from_utf8_lossy(&secret.data.as_ref()?.get(key)?.0).into_owned()))
}
