//! The protocols in which a screen travels, over whatever stream they are given.

pub mod rfb;
pub mod screen;
pub mod websocket;
