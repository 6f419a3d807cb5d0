//! Using a VM by hand, or from a local command.

mod calls;
pub mod console;
pub mod cp;
pub mod exec;
pub mod lease;
pub mod process_tree;
pub mod run;
pub mod screenshot;
pub mod shell;
mod terminal_modes;
