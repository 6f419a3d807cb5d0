//! The screen of one stage's VM.

use super::{Answer, Shared, name, refused};
use crate::views::refusal::in_plain_words;
use crate::wire::{rfb, websocket::Offer};
use axum::extract::{Path, Request};
use axum::response::Response;

/// A namespace, a job's name and a stage's.
type StagePath = Path<(String, String, String)>;

pub async fn screenshot(ui: Shared, Path((namespace, job, stage)): StagePath) -> Answer<bytes::Bytes> {
    Ok(ui.access.screenshot(name(&namespace)?, name(&job)?, Some(&stage)).await?)
}

/// Relays a VM's console. A browser tells a page nothing about a refused WebSocket, so a refusal is sent inside the
/// WebSocket, as a VNC error.
pub async fn console(ui: Shared, Path((namespace, job, stage)): StagePath, mut request: Request) -> Answer<Response> {
    let offer = Offer::of(&mut request).ok_or_else(|| refused("a console is a WebSocket"))?;
    let display = ui.access.console(name(&namespace)?, name(&job)?, Some(&stage)).await;
    Ok(offer.accept(async move |mut viewer| match display {
        Ok(mut display) => {
            rfb::admit(&mut viewer, None).await?;
            rfb::relay(&mut viewer, &mut display).await
        }
        Err(error) => rfb::turn_away(&mut viewer, &in_plain_words(&error)).await,
    }))
}
