//! A host and a port.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};

/// Where a node can be reached.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    /// A name or an IP address, without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl Address {
    /// Parses a host without a port. The error describes what was expected.
    pub(crate) fn parse_host(text: &str) -> Result<String, &'static str> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let is_name = (1..=253).contains(&text.len())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        if is_name || bare.parse::<Ipv6Addr>().is_ok() {
            Ok(bare.into())
        } else {
            Err("a host name or IP address, with no scheme or port")
        }
    }

    /// Parses `host:port`, or a host on its own, in which case the port is 0.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let with_port = || {
            let (host, port) = text.rsplit_once(':')?;
            Some(Self { host: Self::parse_host(host).ok()?, port: port.parse().ok()? })
        };
        let alone = Self::parse_host(text).ok().map(|host| Self { host, port: 0 });
        alone.or_else(with_port).ok_or("a host name or IP address, with or without a port")
    }

    /// Parses `host:port`, and refuses a host without a port.
    pub(crate) fn parse_with_port(text: &str) -> Result<Self, &'static str> {
        let parsed =
            Self::parse(text).ok().filter(|address| address.port != 0 || text.ends_with(":0"));
        parsed.ok_or("HOST:PORT")
    }

    /// Returns whether the host is `localhost` or a loopback IP address. No name is looked up.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }

    /// Looks the host up, which may block.
    pub(crate) fn resolve(&self) -> std::io::Result<Vec<SocketAddr>> {
        Ok((self.host.as_str(), self.port).to_socket_addrs()?.collect())
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_both_kinds_of_ip_address_parse() {
        for (text, shown) in [
            ("ps_0.job-a", "ps_0.job-a:0"),
            ("127.0.0.1:80", "127.0.0.1:80"),
            ("::1", "[::1]:0"),
            ("[::1]", "[::1]:0"),
            ("[::1]:80", "[::1]:80"),
        ] {
            assert_eq!(Address::parse(text).unwrap().to_string(), shown);
        }
        for text in ["", "a/b", "user@host", "host:port", "host:65536", "[host]"] {
            assert!(Address::parse(text).is_err(), "{text}");
        }
    }
}
