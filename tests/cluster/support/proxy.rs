//! A TCP proxy that cuts its connections.

use std::io::{Read, copy};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rand::{RngExt, SeedableRng};

/// It serves until the test process ends.
pub struct Proxy {
    pub port: u16,
    cuts: Arc<AtomicUsize>,
}

impl Proxy {
    /// Each direction of each connection is cut after a number of bytes drawn from `lifetime`.
    pub fn start(target: u16, lifetime: Range<u64>, seed: u64) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), cuts: Arc::default() };
        let (cuts, mut rng) = (proxy.cuts.clone(), rand_chacha::ChaCha8Rng::seed_from_u64(seed));
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)) else {
                    continue;
                };
                let [client, server] = [client, server].map(Arc::new);
                for (from, to) in [(client.clone(), server.clone()), (server, client)] {
                    let (limit, cuts) = (rng.random_range(lifetime.clone()), cuts.clone());
                    std::thread::spawn(move || {
                        let _already_cut = to.set_nodelay(true);
                        if copy(&mut (&*from).take(limit), &mut &*to)
                            .is_ok_and(|bytes| bytes == limit)
                        {
                            cuts.fetch_add(1, Ordering::Relaxed);
                        }
                        let _already_cut = [from, to].map(|stream| stream.shutdown(Shutdown::Both));
                    });
                }
            }
        });
        proxy
    }

    pub fn cuts(&self) -> usize {
        self.cuts.load(Ordering::Relaxed)
    }
}
