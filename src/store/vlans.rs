//! The VLANs of private bridges. A grant makes a VM a member of one, and only the VM's end frees it again.

use super::change::Change;
use super::{Leader, Result};
use crate::api::network::PrivateNetwork;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{query, query_scalar};
use uuid::Uuid;

/// A VM of ours that may have a card with this tag.
#[derive(Serialize, Deserialize, Debug)]
pub struct Member {
    pub vmid: i32,
    pub token: Uuid,
    pub bridge: String,
    pub tag: i32,
}

impl Leader {
    /// Records members that have been found in Proxmox, unless they are known.
    pub async fn note_vlan_members(&self, members: &[Member]) -> Result<()> {
        let note = query! {"
        INSERT INTO sandpool.vlan_members SELECT * FROM jsonb_populate_recordset(NULL::sandpool.vlan_members, $1) ON CONFLICT DO NOTHING",
        json!(members)};
        self.change(note).await.map(drop)
    }

    /// Returns the members whose vmid has no slot with a VM, so that no clean-up will come to them.
    pub async fn stray_vlan_members(&self, bridge: &str) -> Result<Vec<Member>> {
        let strays = query_scalar! {"
            SELECT to_json(m) FROM sandpool.vlan_members m WHERE bridge = $1
            AND NOT EXISTS (SELECT FROM public.vm_pool_leases WHERE vmid = m.vmid AND vm_state <> 'absent')", bridge};
        self.all(strays).await
    }

    pub async fn forget_vlan_member(&self, member: &Member) -> Result<()> {
        let forget =
            query!("DELETE FROM sandpool.vlan_members WHERE vmid = $1 AND token = $2", member.vmid, member.token);
        self.change(forget).await.map(drop)
    }

    /// Retires one spare VM, of any pool, that has a tag of this network, unless such a tag is about to be free anyway.
    pub async fn retire_spare_with_vlan(&self, PrivateNetwork { bridge, vlans, .. }: &PrivateNetwork) -> Result<()> {
        let retire = query_scalar! {"
            WITH tagged AS (SELECT vmid FROM sandpool.vlan_members WHERE bridge = $1 AND tag BETWEEN $2 AND $3)
            UPDATE public.vm_pool_leases SET vm_state = 'dirty' WHERE vmid = (
                SELECT vmid FROM public.vm_pool_leases WHERE vmid IN (SELECT vmid FROM tagged)
                AND status <> 'leased' AND vm_state IN ('cloning', 'starting', 'ready')
                AND NOT EXISTS (SELECT FROM public.vm_pool_leases JOIN tagged USING (vmid) WHERE vm_state = 'dirty' AND problem IS NULL)
                LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING json_build_array(pool_uid, vmid)", bridge, vlans.min, vlans.max};
        let retired = self.first(retire).await?;
        self.announce(retired.map(|(pool, vmid)| Change::VmDiscarded { pool, vmid }));
        Ok(())
    }
}
