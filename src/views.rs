//! What people ask about pools and jobs, worked out once for whatever shows it. Nothing here renders.

pub mod fleet;
pub mod sizing;
pub mod why;
