//! Where a node listens, what it advertises.
//!
//! Binding and advertising are separate: the name by which others reach a node, such as that of a
//! Kubernetes service, need not be an address of its own host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use gradmill_common::{Error, Result};

use crate::config::var;
use crate::{Access, Address, NodeConfig};

/// A bound port.
#[derive(Debug)]
pub struct Listener {
    pub(crate) socket: TcpListener,
    pub(crate) access: Access,
    /// The address that other nodes dial.
    pub advertised: Address,
}

impl Listener {
    /// The scheduler's port: on loopback if its address is there, and otherwise everywhere.
    pub fn for_scheduler(config: &NodeConfig) -> Result<Self> {
        // A service name may not resolve until the scheduler is up.
        let resolved = config.scheduler.resolve().unwrap_or_default();
        let only =
            loopback(&resolved).filter(|_| !may_be_public(&config.scheduler, &config.access));
        Self::bind(&config.access, only, config.scheduler.port, config.scheduler.clone())
    }

    /// A server's port. This blocks until the scheduler's name resolves.
    pub fn for_server(config: &NodeConfig) -> Result<Self> {
        let scheduler = resolve_patiently(config)?;
        let chosen = match (&config.node_host, &config.interface) {
            (Some(address), _) => Some(address.clone()),
            (None, Some(name)) => Some(SocketAddr::new(interface_address(name)?, 0).into()),
            (None, None) => None,
        };
        let is_public = |address| may_be_public(address, &config.access);
        let chosen_loopback = chosen
            .as_ref()
            .filter(|address| !is_public(address))
            .and_then(|address| loopback(&address.resolve().ok()?));
        let (only, advertised) = match (loopback(&scheduler), chosen.clone()) {
            (_, Some(chosen)) if chosen_loopback.is_some() => (chosen_loopback, chosen),
            // The server is on the scheduler's host, so the scheduler's name reaches it too.
            (Some(_), chosen) if is_public(&config.scheduler) => {
                (None, chosen.unwrap_or(Address { port: 0, ..config.scheduler.clone() }))
            }
            // All nodes of such a job are on this host, whatever else the server is known as.
            (Some(ip), _) => (Some(ip), SocketAddr::new(ip, 0).into()),
            (None, Some(chosen)) => (None, chosen),
            (None, None) => (None, SocketAddr::new(address_towards(&scheduler)?, 0).into()),
        };
        Self::bind(&config.access, only, config.port, advertised)
    }

    /// A port on just the address that is given.
    pub fn at(listen: &Address, access: &Access) -> Result<Self> {
        access.tls.check(true, false)?;
        let resolved = listen.resolve().map_err(Error::io(format!("listen on {listen}")))?;
        Self::bind(access, resolved.first().map(SocketAddr::ip), listen.port, listen.clone())
    }

    fn bind(
        access: &Access,
        only: Option<IpAddr>,
        port: u16,
        mut advertised: Address,
    ) -> Result<Self> {
        if !only.is_some_and(|ip| ip.is_loopback())
            && access.token.is_none()
            && !access.allow_anonymous
        {
            return Err(var::TOKEN.error(format!(
                "not set, and {} is not on loopback. Give every node the same secret, or set {}=1",
                advertised.host,
                var::ALLOW_ANONYMOUS.name
            )));
        }
        let candidates = match only {
            Some(ip) => vec![SocketAddr::new(ip, port)],
            // The first takes both IPv6 and IPv4; the second is for hosts without IPv6.
            None => {
                vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
            }
        };
        let listen = || {
            let socket = TcpListener::bind(&candidates[..])?;
            socket.set_nonblocking(true)?;
            Ok((socket.local_addr()?.port(), socket))
        };
        let (port, socket) = listen().map_err(Error::io(format!("listen on {}", candidates[0])))?;
        if advertised.port == 0 {
            advertised.port = port;
        }
        Ok(Self { socket, access: access.clone(), advertised })
    }
}

/// The first address, if all of them are on loopback. Dialling 0.0.0.0 reaches loopback too, but
/// whoever writes that means every interface.
fn loopback(addresses: &[SocketAddr]) -> Option<IpAddr> {
    let all_local = addresses.iter().all(|address| address.ip().is_loopback());
    addresses.first().filter(|_| all_local).map(SocketAddr::ip)
}

/// Whether other hosts may reach this one by `address`, even if it resolves to loopback here:
/// Debian and Ubuntu give a host's own name the address 127.0.1.1. A job with no token stays on
/// loopback.
fn may_be_public(address: &Address, access: &Access) -> bool {
    let host = address.host.to_lowercase();
    let means_loopback = host.parse::<IpAddr>().is_ok()
        || host.split(['.', '-']).any(|word| word.starts_with("localhost") || word == "loopback");
    !means_loopback && (access.token.is_some() || access.allow_anonymous)
}

/// A container's name resolves only once it runs, and nodes start in any order.
fn resolve_patiently(config: &NodeConfig) -> Result<Vec<SocketAddr>> {
    let start = Instant::now();
    let mut next_log = Duration::ZERO;
    loop {
        let error = match config.scheduler.resolve() {
            Ok(addresses) => return Ok(addresses),
            Err(error) => error,
        };
        if start.elapsed() >= config.timeout {
            let (address, cause) = (config.scheduler.to_string(), error.to_string());
            return Err(Error::SchedulerDown { address, silent: start.elapsed(), cause });
        }
        if start.elapsed() >= next_log {
            tracing::warn!("waiting for the scheduler at {}: {error}", config.scheduler);
            next_log += config.log_interval();
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

/// This host's address on the route to `peer`. Connecting a UDP socket sends nothing.
pub fn address_towards(peer: &[SocketAddr]) -> Result<IpAddr> {
    let route = |unspecified: IpAddr| {
        let socket = UdpSocket::bind((unspecified, 0))?;
        socket.connect(peer)?;
        Ok(socket.local_addr()?.ip())
    };
    route(Ipv4Addr::UNSPECIFIED.into())
        .or_else(|_: std::io::Error| route(Ipv6Addr::UNSPECIFIED.into()))
        .map_err(Error::io("find a route to the scheduler"))
}

fn interface_address(name: &str) -> Result<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().map_err(Error::io("list the network interfaces"))?;
    let named = interfaces.iter().filter(|interface| interface.name == name);
    named.map(if_addrs::Interface::ip).min_by_key(IpAddr::is_ipv6).ok_or_else(|| {
        let known: std::collections::BTreeSet<_> =
            interfaces.iter().map(|each| &each.name).collect();
        var::INTERFACE.error(format!("no interface {name:?} has an address; there are {known:?}"))
    })
}
