//! The real machines behind those guests that have one, and the place where they run.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use super::guest::{Guest, Runs};
use super::qemu::Machine;
use super::switch::Switch;

/// A folder and a process group that end with their stack, however that ends.
#[derive(Clone)]
pub struct Host {
    pub dir: PathBuf,
    pub group: i32,
}

impl Host {
    pub(super) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.dir).process_group(self.group).stdin(Stdio::null());
        command
    }
}

#[derive(Default)]
pub struct Machines {
    pub host: Option<Host>,
    pub switch: Switch,
    by_vmid: HashMap<u32, Arc<Machine>>,
}

impl Machines {
    pub fn get(&self, vmid: u32) -> Option<Arc<Machine>> {
        self.by_vmid.get(&vmid).cloned()
    }

    /// Gives a guest its disk, if it is a real one.
    pub fn create(&mut self, guest: &Guest) {
        if matches!(guest.runs, Runs::Qemu | Runs::ToolsImage) && !guest.template {
            let host = self.host.as_ref().expect("real guests need a stack");
            let machine = Machine::create(host, guest);
            self.switch.add(guest.instance, machine.folder());
            self.by_vmid.insert(guest.vmid, Arc::new(machine));
        }
    }

    pub fn destroy(&mut self, vmid: u32) {
        if let Some(machine) = self.by_vmid.remove(&vmid) {
            machine.destroy();
        }
    }

    /// The vmids whose guests have powered themselves off.
    pub fn halted(&self) -> Vec<u32> {
        self.by_vmid.iter().filter(|(_, machine)| machine.has_halted()).map(|(vmid, _)| *vmid).collect()
    }
}
