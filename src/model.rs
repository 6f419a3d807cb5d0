//! The rules that need nothing but values. No I/O.

pub mod demand;
pub mod digest;
pub mod files;
pub mod frames;
pub mod gitops;
pub mod identity;
pub mod isolation;
pub mod lints;
pub mod marker;
pub mod needs;
pub mod pace;
pub mod privileges;
pub mod properties;
pub mod ranges;
pub mod reasons;
pub mod room;
pub mod text;
pub mod turns;
pub mod workplace;
