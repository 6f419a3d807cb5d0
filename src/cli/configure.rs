//! Writing and checking manifests before they are applied.

pub mod check;
pub mod grants;
pub mod import;
pub mod plan;
mod review;
