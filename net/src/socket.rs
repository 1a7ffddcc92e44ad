//! Tunes the options of a TCP socket.

use std::net::IpAddr;

use socket2::SockRef;
use tokio::net::TcpStream;

/// How much unsent data the kernel may hold beyond what is in flight. Everything else waits in the
/// outbox, where an urgent parcel can still overtake it.
const UNSENT_BYTES: u32 = 256 << 10;

/// Sets the socket's options. They affect only speed, so a kernel's refusal is ignored.
pub(crate) fn tune(stream: &TcpStream) {
    let socket = SockRef::from(stream);
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_notsent_lowat(UNSENT_BYTES);
    // Avoid BBR on a private network. Its pacing costs a timer for each packet, and its probing
    // leaves a link that is saturated in both directions idle a tenth of the time. Reno is the
    // fallback because unprivileged users may always choose it.
    let is_near = stream.peer_addr().is_ok_and(|peer| is_private(peer.ip().to_canonical()));
    if is_near && socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        let _ = socket.set_tcp_congestion(b"cubic").or_else(|_| socket.set_tcp_congestion(b"reno"));
    }
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_loopback() || address.is_private(),
        IpAddr::V6(address) => address.is_loopback() || address.is_unique_local(),
    }
}
