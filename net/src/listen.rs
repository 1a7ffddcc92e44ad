//! Chooses the address that a node listens on, and the address that it advertises to other nodes.
//!
//! Binding and advertising are separate, because the name by which others reach a node, such as the
//! name of a Kubernetes service, need not be an address of the node's own host. A port is opened
//! beyond loopback only if the job has a token or allows anonymous access.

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
    /// Binds the scheduler's port: on loopback if the scheduler's address means loopback, and
    /// otherwise on every interface.
    pub fn for_scheduler(config: &NodeConfig) -> Result<Self> {
        // A service name may not resolve until the scheduler is up.
        let resolved = config.scheduler.resolve().unwrap_or_default();
        let is_public = may_be_public(&config.scheduler, &config.access);
        let bind_ip = if is_public { None } else { loopback(&resolved) };
        Self::bind(&config.access, bind_ip, config.scheduler.port, config.scheduler.clone())
    }

    /// Binds a server's port, and works out which address to advertise. Blocks until the
    /// scheduler's name resolves.
    pub fn for_server(config: &NodeConfig) -> Result<Self> {
        let scheduler = resolve_patiently(config)?;
        let configured = match (&config.node_host, &config.interface) {
            (Some(address), _) => Some(address.clone()),
            (None, Some(name)) => Some(SocketAddr::new(interface_address(name)?, 0).into()),
            (None, None) => None,
        };
        let is_public = |address| may_be_public(address, &config.access);
        let configured_loopback = configured
            .as_ref()
            .filter(|address| !is_public(address))
            .and_then(|address| loopback(&address.resolve().ok()?));
        let (bind_ip, advertised) = match (loopback(&scheduler), configured.clone()) {
            (_, Some(configured)) if configured_loopback.is_some() => {
                (configured_loopback, configured)
            }
            // The server is on the scheduler's host, so the scheduler's name reaches it too.
            (Some(_), configured) if is_public(&config.scheduler) => {
                (None, configured.unwrap_or(Address { port: 0, ..config.scheduler.clone() }))
            }
            // The scheduler listens only on loopback, so the whole job is on this host, whatever
            // address is configured for the server.
            (Some(ip), _) => (Some(ip), SocketAddr::new(ip, 0).into()),
            (None, Some(configured)) => (None, configured),
            (None, None) => (None, SocketAddr::new(address_towards(&scheduler)?, 0).into()),
        };
        Self::bind(&config.access, bind_ip, config.port, advertised)
    }

    /// Binds a port on the given address only.
    pub fn at(listen: &Address, access: &Access) -> Result<Self> {
        access.tls.check(true, false)?;
        let resolved = listen.resolve().map_err(Error::io(format!("listen on {listen}")))?;
        Self::bind(access, resolved.first().map(SocketAddr::ip), listen.port, listen.clone())
    }

    /// Binds `port` on `bind_ip`, or on every interface if that is `None`. If the port of
    /// `advertised` is 0, it is replaced by the port that was bound.
    fn bind(
        access: &Access,
        bind_ip: Option<IpAddr>,
        port: u16,
        mut advertised: Address,
    ) -> Result<Self> {
        if !bind_ip.is_some_and(|ip| ip.is_loopback())
            && access.token.is_none()
            && !access.allow_anonymous
        {
            return Err(var::TOKEN.error(format!(
                "not set, and {} is not on loopback. Give every node the same secret, or set {}=1",
                advertised.host,
                var::ALLOW_ANONYMOUS.name
            )));
        }
        let candidates = match bind_ip {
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

/// Returns the first address, if all of them are on loopback. 0.0.0.0 does not count: dialling it
/// reaches loopback too, but a user who writes it means every interface.
fn loopback(addresses: &[SocketAddr]) -> Option<IpAddr> {
    let all_local = addresses.iter().all(|address| address.ip().is_loopback());
    if all_local { addresses.first().map(SocketAddr::ip) } else { None }
}

/// Returns whether other hosts may reach this host by the name in `address`, even if the name
/// resolves to loopback here. Debian and Ubuntu, for example, map a host's own name to 127.0.1.1.
/// The answer is no for a job that has no token and does not allow anonymous access, because such a
/// job must stay on loopback.
fn may_be_public(address: &Address, access: &Access) -> bool {
    let host = address.host.to_lowercase();
    let means_loopback = host.parse::<IpAddr>().is_ok()
        || host.split(['.', '-']).any(|word| word.starts_with("localhost") || word == "loopback");
    !means_loopback && (access.token.is_some() || access.allow_anonymous)
}

/// Resolves the scheduler's name, retrying until the timeout. A container's name resolves only once
/// the container runs, and nodes start in any order.
fn resolve_patiently(config: &NodeConfig) -> Result<Vec<SocketAddr>> {
    let start = Instant::now();
    let mut next_log = Duration::ZERO;
    loop {
        let error = match config.scheduler.resolve() {
            Ok(addresses) => return Ok(addresses),
            Err(error) => error,
        };
        if start.elapsed() >= config.timeout {
            let address = config.scheduler.to_string();
            let cause = error.to_string();
            return Err(Error::SchedulerDown { address, silent: start.elapsed(), cause });
        }
        if start.elapsed() >= next_log {
            tracing::warn!("waiting for the scheduler at {}: {error}", config.scheduler);
            next_log += config.log_interval();
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

/// Returns this host's address on the route to `peer`. It finds that by connecting a UDP socket,
/// which sends nothing.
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

/// Returns an address of the named network interface, preferring IPv4.
fn interface_address(name: &str) -> Result<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().map_err(Error::io("list the network interfaces"))?;
    let named = interfaces.iter().filter(|interface| interface.name == name);
    named.map(if_addrs::Interface::ip).min_by_key(IpAddr::is_ipv6).ok_or_else(|| {
        let known: std::collections::BTreeSet<_> =
            interfaces.iter().map(|interface| &interface.name).collect();
        var::INTERFACE.error(format!("no interface {name:?} has an address; there are {known:?}"))
    })
}
