//! The settings of a TCP connection.

use socket2::SockRef;
use tokio::net::TcpStream;

/// What the kernel takes beyond the data in flight. All else waits in the outbox, where an urgent
/// parcel can still pass it.
const UNSENT_BYTES: u32 = 256 << 10;

/// Each is only for speed, so a kernel may refuse it.
pub(super) fn tune(stream: &TcpStream) {
    let socket = SockRef::from(stream);
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_notsent_lowat(UNSENT_BYTES);
    // Nothing congests within a host, and pacing, as by BBR, costs a timer for each packet.
    if stream.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback()) {
        let _ = socket.set_tcp_congestion(b"reno");
    }
}
