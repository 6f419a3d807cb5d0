//! Files, history and replay belong to a namespace, and not to whichever has its name later.
//!
//! Whatever stores or reads something in a namespace's name first binds that name to the namespace that has it now.

use crate::kubernetes::{call, uid};
use crate::store::namespaces::{Bindings, Inheritance};
use crate::sync::recent::Recent;
use anyhow::Result;
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use std::sync::Arc;
use std::time::Instant;
use uuid::Uuid;

#[derive(Clone)]
pub struct Namespaces {
    api: Api<Namespace>,
    bindings: Bindings,
    recent: Arc<Recent<String, Result<bool, Error>>>,
}

#[derive(Clone, Debug, thiserror::Error)]
enum Error {
    #[error("cannot look up namespace \"{name}\": {cause}")]
    Lookup { name: String, cause: String },
    #[error(transparent)]
    Store(#[from] crate::store::Error),
}

impl Namespaces {
    pub fn new(kube: kube::Client, bindings: Bindings) -> Self {
        Self { api: Api::all(kube), bindings, recent: Arc::default() }
    }

    /// Asks the API server for a namespace's uid, since a watch can lag behind a deletion without any sign of it.
    async fn uid_of(&self, name: &str) -> Result<Option<Uuid>, Error> {
        let namespace = call(self.api.get_metadata_opt(name)).await;
        let namespace = namespace.map_err(|error| Error::Lookup { name: name.into(), cause: format!("{error:#}") })?;
        Ok(namespace.as_ref().and_then(uid))
    }

    /// Binds a name to the namespace that has it, and returns whether there is such a namespace.
    /// Callers share the work, but only if it began after they came.
    pub async fn bind(&self, name: &str) -> Result<bool> {
        let bind = async {
            let Some(uid) = self.uid_of(name).await? else { return Ok(false) };
            self.bindings.bind(name, uid).await?;
            Ok(true)
        };
        self.recent.get(name.into(), Some(Instant::now()), Box::pin(bind)).await.map_err(|error| match error {
            // The access API tells the store's errors from others by their type.
            Error::Store(error) => error.into(),
            lookup => lookup.into(),
        })
    }

    /// Binds the names that a migration found in use. What is under a name that no namespace has goes to no later one.
    pub async fn bind_migrated(&self) -> Result<()> {
        for name in self.bindings.unbound().await? {
            self.bindings.bind_if_unbound(&name, self.uid_of(&name).await?.unwrap_or_default()).await?;
        }
        Ok(())
    }

    /// Gives a namespace what earlier namespaces of its name had. Returns `None` if there is no such namespace.
    pub async fn adopt(&self, name: &str, dry_run: bool) -> Result<Option<Inheritance>> {
        if !self.bind(name).await? {
            return Ok(None);
        }
        Ok(Some(self.bindings.adopt(name, dry_run).await?))
    }
}

/// Returns the message for an adoption by a namespace that does not exist.
pub fn absent(name: &str) -> String {
    format!("there is no namespace \"{name}\"; create it first")
}
