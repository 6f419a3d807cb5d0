//! Addresses that no other stack uses.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU16, Ordering};

use tokio::net::TcpSocket;

/// The port whose listener claims a network. The other ports count up from it. They stay below the kernel's ephemeral
/// range, so that no client takes one while its server restarts.
const CLAIM_PORT: u16 = 20000;

/// A /24 of the loopback network, reserved for as long as this value lives.
pub(crate) struct Network {
    pub ip: Ipv4Addr,
    next_port: AtomicU16,
    _claim: TcpListener,
}

impl Network {
    pub fn claim() -> Self {
        let attempt = |_| {
            let ip = Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), 1);
            Some(Self {
                ip,
                next_port: AtomicU16::new(CLAIM_PORT + 1),
                _claim: TcpListener::bind((ip, CLAIM_PORT)).ok()?,
            })
        };
        (0..100).find_map(attempt).unwrap_or_else(|| panic!("cannot listen on port {CLAIM_PORT} in 127.0.0.0/8"))
    }

    /// Returns the range of cluster IPs. The API server dials a webhook's cluster IP, so they must be loopback too.
    pub fn service_range(&self) -> String {
        let [a, b, c, _] = self.ip.octets();
        format!("{a}.{b}.{c}.0/24")
    }

    pub fn free_addr(&self) -> SocketAddr {
        (0..1000)
            .map(|_| SocketAddr::from((self.ip, self.next_port.fetch_add(1, Ordering::Relaxed))))
            .find(|addr| can_bind(*addr).is_ok())
            .expect("no free port")
    }
}

/// Returns four port numbers that are free on 127.0.0.1, and a listener. No other stack gets them while that lives.
pub(crate) fn claim_ports() -> (TcpListener, [u16; 4]) {
    let attempt = |port: u16| {
        let claim = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
        let ports = [1, 2, 3, 4].map(|offset| port + offset);
        let is_free = |port: &u16| can_bind((Ipv4Addr::LOCALHOST, *port).into()).is_ok();
        ports.iter().all(is_free).then_some((claim, ports))
    };
    (20_500..22_700).step_by(5).find_map(attempt).expect("no free port")
}

/// Fails if the port is taken, even by a program that has bound it on all addresses. It does not listen, or a child
/// forked by another thread just then would keep the port busy.
fn can_bind(addr: SocketAddr) -> std::io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(addr)
}
