//! A TCP proxy that cuts, slows or holds its connections.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use rand::{RngExt, SeedableRng};

const CHUNK_BYTES: usize = 64 << 10;

/// A proxy from `port` to `target` on loopback. It serves until the test process ends.
pub struct Proxy {
    pub port: u16,
    pub target: u16,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    connections: AtomicUsize,
    cuts: AtomicUsize,
    /// The direction towards the target, and then the direction back from it.
    directions: [Direction; 2],
}

#[derive(Default)]
struct Direction {
    bytes: AtomicUsize,
    /// Forwarding pauses while this is locked for writing.
    gate: RwLock<()>,
}

impl Proxy {
    /// Starts a proxy that cuts each connection once either direction has carried a number of bytes
    /// drawn from `lifetime`.
    pub fn start(target: u16, lifetime: Range<u64>, seed: u64) -> Self {
        Self::serve(target, lifetime, seed, Duration::ZERO)
    }

    /// Starts a proxy that forwards at most 64 MB/s on each connection, and has a small receive
    /// buffer.
    pub fn slow(target: u16) -> Self {
        Self::serve(target, u64::MAX - 1..u64::MAX, 0, Duration::from_millis(1))
    }

    fn serve(target: u16, lifetime: Range<u64>, seed: u64, pause: Duration) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        socket2::SockRef::from(&listener).set_recv_buffer_size(4 * CHUNK_BYTES).unwrap();
        let proxy =
            Self { port: listener.local_addr().unwrap().port(), target, counts: Arc::default() };
        let counts = proxy.counts.clone();
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)) else {
                    continue;
                };
                counts.connections.fetch_add(1, Ordering::Relaxed);
                let [client, server] = [client, server].map(Arc::new);
                let ends = [(client.clone(), server.clone()), (server, client)];
                for (index, (from, to)) in ends.into_iter().enumerate() {
                    let limit = rng.random_range(lifetime.clone());
                    let counts = counts.clone();
                    std::thread::spawn(move || {
                        let mut source = (&*from).take(limit);
                        let _already_cut =
                            forward(&mut source, &to, pause, &counts.directions[index]);
                        counts.cuts.fetch_add((source.limit() == 0).into(), Ordering::Relaxed);
                        let _already_cut = [from, to].map(|stream| stream.shutdown(Shutdown::Both));
                    });
                }
            }
        });
        proxy
    }

    pub fn connections(&self) -> usize {
        self.counts.connections.load(Ordering::Relaxed)
    }

    pub fn cuts(&self) -> usize {
        self.counts.cuts.load(Ordering::Relaxed)
    }

    /// Returns the number of bytes sent to the target so far, and the number received from it.
    pub fn bytes(&self) -> [usize; 2] {
        self.counts.directions.each_ref().map(|direction| direction.bytes.load(Ordering::Relaxed))
    }

    /// Holds back everything that the target sends, until the returned guard is dropped.
    pub fn hold_replies(&self) -> impl Drop {
        self.counts.directions[1].gate.write().unwrap()
    }
}

fn forward(
    mut from: impl Read,
    mut to: &TcpStream,
    pause: Duration,
    direction: &Direction,
) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut chunk = vec![0; CHUNK_BYTES];
    while let length @ 1.. = from.read(&mut chunk)? {
        drop(direction.gate.read());
        direction.bytes.fetch_add(length, Ordering::Relaxed);
        to.write_all(&chunk[..length])?;
        std::thread::sleep(pause);
    }
    Ok(())
}
