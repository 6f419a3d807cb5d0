//! Sending files in, and getting their results back.

pub mod get;
mod results;
pub mod submit;
pub mod upload;
