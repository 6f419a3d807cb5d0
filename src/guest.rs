//! Work inside one VM that is proven to be ours. Whatever comes back is from a guest that may run malware.

pub mod command;
mod script;

pub use script::Unfit;

use crate::fleet::budget::Budget;
use crate::proxmox::Client;
use crate::proxmox::qemu::Vm;

pub struct Guest<'a> {
    pub client: &'a Client,
    pub budget: &'a Budget,
    pub vm: &'a Vm,
}
