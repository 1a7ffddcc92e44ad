//! The settings of a TCP connection.

use std::net::IpAddr;

use socket2::SockRef;
use tokio::net::TcpStream;

/// What the kernel takes beyond the data in flight. All else waits in the outbox, where an urgent
/// parcel can still pass it.
const UNSENT_BYTES: u32 = 256 << 10;

/// Each is only for speed, so a kernel may refuse it.
pub(crate) fn tune(stream: &TcpStream) {
    let socket = SockRef::from(stream);
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_notsent_lowat(UNSENT_BYTES);
    // BBR's pacing costs a timer for each packet, and its probing leaves a link that is full in both
    // directions a tenth idle. Reno is the one that every user may choose.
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
