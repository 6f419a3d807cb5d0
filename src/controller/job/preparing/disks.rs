//! Gives a reader's VM the disks of its sources, read-only, and tells it what is known of them.

use crate::api::job::StageStatus;
use crate::controller::job::leased::{Leased, VmError};
use crate::controller::job::step::{AfterStep, Current, files_of};
use crate::controller::job::{Reconciler, collecting, sources};
use crate::fleet::health::Activity;
use crate::fleet::readers;
use crate::model::disks::serial;
use crate::model::files;
use crate::model::marker::Marker;
use crate::model::reasons::Class;
use crate::proxmox::ownership::OwnedVm;
use crate::store::phases::{Ended, StageRow};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// Returns the text of a reader's `sandpool.json`. It depends only on what no longer changes, since its hash is checked.
pub fn account(reader: Current) -> String {
    let sources = sources::of(reader.spec, reader.rows).into_iter().enumerate();
    let stages = Vec::from_iter(sources.filter_map(|(index, source)| account_of(reader, index, source?)));
    format!("{:#}\n", json!({"version": 1, "sample": reader.job.spec.sample, "stages": stages}))
}

fn account_of(Current { job, rows, .. }: Current, index: usize, (row, ended): (&StageRow, &Ended)) -> Option<Value> {
    let (spec, (_, stopped)) = (job.spec.stages.get(row.position)?, ended.stopped_vm()?);
    let ticket = ended.command.ticket.as_ref();
    let inputs = files::inputs(&job.spec, spec, |name| files_of(rows, name));
    let (files, missing_files) = (ended.outputs.files.clone(), collecting::missing(spec, &ended.outputs));
    let after_message = ended.watch.after_fault.clone();
    Some(json!({
        "name": row.name,
        "pool": row.pool,
        "template": ended.hand_over.as_ref()?.template,
        "startTime": ended.hand_over.as_ref()?.at,
        "reason": ended.reason,
        "message": ended.message,
        "frozen": ended.watch.is_frozen,
        "observed": ended.watch.observed,
        "gaps": files::gaps(&StageStatus { files, missing_files, after_message, ..StageStatus::default() }),
        "guestTime": ticket.and_then(|ticket| ticket.clock.time),
        "workDir": ticket.map(|ticket| &ticket.place.folder),
        "inputs": Vec::from_iter(inputs.iter().map(|(name, content)| json!({"name": name, "sha256": content.sha256()}))),
        "serials": Vec::from_iter(stopped.drives.iter().map(|drive| serial(index, drive))),
    }))
}

impl Reconciler {
    /// Attaches the disks to a VM that is stamped. Returns what is to follow instead of the hand-over, if anything is.
    pub(super) async fn attach_disks(&self, stage: Current<'_>, reader: &Leased<'_>) -> Result<Option<AfterStep>> {
        for (index, source) in sources::of(stage.spec, stage.rows).into_iter().enumerate() {
            let source = self.leased(source.context("a stage in disks has not run")?.0).await?;
            let volumes = match source.lend_to(reader).await {
                Err(VmError::Unfit(why)) => return source.discard(&why).await.map(Some),
                volumes => volumes?,
            };
            if let Err(error) = reader.attach(index, &volumes).await {
                return reader.recover(Activity::HandOver, error).await.map(Some);
            }
            // A volume is named after its vmid, so it was this source's only if the source is still there.
            match source.find().await {
                Err(VmError::Unfit(why)) => return source.discard(&why).await.map(Some),
                found => found?,
            };
        }
        Ok(None)
    }
}

impl Leased<'_> {
    /// Names the reader in this VM's marker, and returns this VM's volumes by their keys.
    async fn lend_to(&self, reader: &Leased<'_>) -> Result<BTreeMap<String, String>, VmError> {
        let (client, own) = (&self.connection.client, self.find().await?);
        client.ensure_stopped(&own).await?;
        let new = (reader.lease.vmid, reader.lease.vm_token.unwrap_or_default());
        if !own.marker.readers.contains(&new) {
            let readers = readers::remaining(client, &own).await?.into_iter().chain([new]).collect();
            self.write_marker(&own, Marker { readers, ..own.marker.clone() }).await?;
        }
        Ok(own.config.own_volumes())
    }

    async fn attach(&self, index: usize, volumes: &BTreeMap<String, String>) -> Result<(), VmError> {
        let own = self.find_stamped().await?;
        let lacking = |own: &OwnedVm| {
            Vec::from_iter(volumes.iter().filter(|(drive, _)| !own.config.has_disk(&serial(index, drive))))
        };
        let values =
            lacking(&own).into_iter().map(|(drive, volume)| format!("{volume},ro=1,serial={}", serial(index, drive)));
        let disks = Vec::from_iter(own.config.free_disk_places().zip(values));
        let changes = Vec::from_iter(disks.iter().map(|(place, value)| (&**place, &**value)));
        if !changes.is_empty() {
            self.connection.client.configure(&own, &changes).await.map_err(|error| match error.class() {
                Class::Definite => self.unfit(&format!("cannot take the disks of an earlier stage: {error}")),
                _ => error.into(),
            })?;
        }
        // Proxmox accepts a disk that it cannot plug in, and leaves the change pending.
        match lacking(&self.find().await?).is_empty() {
            true => Ok(()),
            false => Err(self.unfit("cannot take a disk while it runs; add disk to its template's hotplug option")),
        }
    }
}
