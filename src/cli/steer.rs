//! Changing the course of a job that has begun.

pub mod hold;
pub mod release;
pub mod stop;
