//! What several commands use: common flags, printing, transfers and the reading of manifests.

pub mod manifest;
pub mod options;
pub mod terminal;
pub mod transfer;
