//! `analysisjobs/NAME/screenshot` and `/console`. No credential of Proxmox's leaves the controller.

use super::{Access, Answer, Refusal, bad_request, caller, name, parse};
use crate::guest::screen::{Display, ScreenError, ScreenReader};
use crate::store::screens::HandedOverVm;
use crate::wire::{rfb, websocket::Offer};
use axum::extract::{Path, RawQuery, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use std::time::Duration;

pub type JobPath = Path<(String, String)>;

const LEASE_POLL: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
struct StageQuery {
    stage: Option<String>,
    /// The job's uid, for a caller that must not reach a later job of the same name.
    uid: Option<uuid::Uuid>,
}

impl Access {
    pub(super) async fn handed_over_vm(
        &self,
        Path((namespace, job)): &JobPath,
        query: &RawQuery,
    ) -> Answer<HandedOverVm> {
        let StageQuery { stage, uid } = parse(query)?;
        let namespace = self.namespace(namespace).await?;
        let vm = self.reader.handed_over_vm(namespace, name(job)?, stage.as_deref().map(name).transpose()?).await?;
        let which = stage.map(|stage| format!(" at stage \"{stage}\"")).unwrap_or_default();
        let message = format!("job \"{job}\" has no VM that runs or is held{which}; see sandpool why {job}");
        vm.filter(|vm| uid.is_none_or(|uid| uid == vm.job_uid)).ok_or(Refusal(StatusCode::NOT_FOUND, message))
    }

    async fn on_display<T>(
        &self,
        vm: &HandedOverVm,
        action: impl AsyncFnOnce(&Display) -> Result<T, ScreenError>,
    ) -> Answer<T> {
        let connection = self.connections.get(&vm.lease.pool.recipe.secret).await;
        let connection = connection.map_err(|error| Refusal(StatusCode::BAD_GATEWAY, error.to_string()))?;
        let display = Display { client: &connection.client, installation: vm.installation, lease: &vm.lease };
        action(&display).await.map_err(|error| match error {
            ScreenError::Absent(_) => Refusal(StatusCode::CONFLICT, error.to_string()),
            _ => Refusal(StatusCode::BAD_GATEWAY, error.to_string()),
        })
    }
}

pub async fn screenshot(State(access): State<Access>, path: JobPath, query: RawQuery) -> Answer<Response> {
    let vm = access.handed_over_vm(&path, &query).await?;
    let png = access.on_display(&vm, async |display| ScreenReader::default().screenshot(display).await).await?;
    Ok(([(header::CONTENT_TYPE, "image/png")], png).into_response())
}

pub async fn console(
    State(access): State<Access>,
    path: JobPath,
    query: RawQuery,
    mut request: Request,
) -> Answer<Response> {
    let offer = Offer::of(&mut request).ok_or_else(|| bad_request("a console is a WebSocket; use sandpool console"))?;
    let vm = access.handed_over_vm(&path, &query).await?;
    let mut display = access.on_display(&vm, async |display| display.open().await).await?;
    access.external_writer.note_console(&vm, &caller(request.headers())).await?;
    access.metrics.consoles.inc();
    Ok(offer.accept(move |mut viewer| async move {
        let session = async {
            rfb::admit(&mut viewer, None).await?;
            rfb::relay(&mut viewer, &mut display).await
        };
        // The console also closes when the database cannot say whether the lease is live.
        let lease_ended = async {
            while access.reader.can_still_be_watched(&vm).await.unwrap_or(false) {
                tokio::time::sleep(LEASE_POLL).await;
            }
        };
        tokio::select! { _ = session => {}, () = lease_ended => {} }
    }))
}
