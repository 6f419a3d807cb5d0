//! Sending files in, and getting their results back.

pub mod erase;
pub mod get;
pub mod report;
mod results;
mod samples;
pub mod submit;
mod summary;
pub mod upload;
pub mod wait;
