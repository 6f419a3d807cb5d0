//! What every replica serves, leader or not.

mod certificate;
pub mod probes;
pub mod webhook;
