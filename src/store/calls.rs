//! The record of what users do in leased VMs. It is also what makes a call run at most once.

use super::history::ExternalWriter;
use super::screens::HandedOverVm;
use super::{Reader, Result};
use crate::model::identity::storable;
use crate::model::live::Call;
use crate::model::work_folder::Ticket;
use serde_json::json;
use sqlx::query_scalar;

impl Reader {
    /// Returns the ticket that an earlier try at this call has recorded.
    pub async fn ticket_of(&self, vm: &HandedOverVm, call: &Call) -> Result<Option<Ticket>> {
        self.first(query_scalar!(
            "SELECT to_json(ticket) FROM sandpool.calls WHERE lease_id = $1 AND id = $2",
            vm.lease.id,
            call.id
        ))
        .await
    }
}

impl ExternalWriter {
    /// Records a call before it is run. Returns the ticket to use, which is that of the first try to get here, or `None`
    /// if the lease has ended.
    pub async fn record_call(
        &self,
        vm: &HandedOverVm,
        call: &Call,
        user: &str,
        ticket: &Ticket,
    ) -> Result<Option<Ticket>> {
        let record = query_scalar! {"
            INSERT INTO sandpool.calls AS c (lease_id, id, made_by, action, ticket)
            SELECT lease_id, $3, left($4, 253), $5, $6 FROM public.vm_pool_leases WHERE vmid = $1 AND lease_id = $2 AND status = 'leased'
            ON CONFLICT (lease_id, id) DO UPDATE SET ticket = c.ticket RETURNING to_json(ticket)",
        vm.lease.vmid, vm.lease.id, call.id, storable(user), storable(&call.summary()), json!(ticket)};
        self.0.first(record).await
    }
}
