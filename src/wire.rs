//! Protocols that work over any stream: TLS, zstd, and RFB (VNC) and WebSockets, which carry a screen.

pub mod rfb;
pub mod screen;
pub mod tls;
pub mod websocket;
pub mod zstd;
