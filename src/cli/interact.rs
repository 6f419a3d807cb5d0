//! Using a VM by hand, or from a local command.

pub mod console;
pub mod lease;
pub mod process_tree;
pub mod run;
pub mod screenshot;
pub mod shell;
