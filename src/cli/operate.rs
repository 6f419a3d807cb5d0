//! Running and looking after an installation.

pub mod adopt;
pub mod controller;
pub mod crds;
pub mod database_password;
pub mod doctor;
