//! What every replica serves, leader or not.

pub mod access;
pub mod certificate;
pub mod probes;
pub mod webhook;
