//! The rules that need nothing but values. No I/O.

pub mod needs;
pub mod workplace;
