//! Protocols, over whatever stream they are given: TLS, and those in which a screen travels.

pub mod rfb;
pub mod screen;
pub mod tls;
pub mod websocket;
