//! Loads the TLS settings, and does the handshake at either end of a connection.

use std::sync::Arc;
use std::{fmt, io};

use gradmill_common::{Error, Result};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Outage;
use crate::config::{Config, Setting, var};
use crate::migration::Socket;

/// The first byte that a TLS client sends.
const HANDSHAKE: u8 = 22;

/// A connection, with or without TLS.
pub(crate) trait Connection: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connection for T {}

/// A node's TLS settings for listening and for dialling. By default both are in plain text.
#[derive(Clone, Default)]
pub struct Tls {
    acceptor: Option<TlsAcceptor>,
    connector: Option<TlsConnector>,
    /// The name that peers' certificates must have, or `None` for the host that was dialled.
    name: Option<ServerName<'static>>,
}

/// An incoming connection, after any handshake.
pub(crate) enum Accepted {
    /// Encrypted if the port takes TLS, and in plain text if it does not.
    AsRequired(Box<dyn Connection>),
    /// Plain text, on a port that takes TLS.
    Unencrypted(Socket),
}

/// A node's own certificate chain and private key.
struct Identity(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

impl Tls {
    pub(crate) fn load(config: &Config) -> Result<Self> {
        let roots = read(config, var::TLS_CA, |pem| {
            let mut roots = RootCertStore::empty();
            certificates(pem)?
                .into_iter()
                .try_for_each(|root| roots.add(root))
                .map_err(describe)?;
            Ok(Arc::new(roots))
        })?;
        let is_mutual = config.switch(var::TLS_MUTUAL)?.unwrap_or(false);
        let name = config.get(var::TLS_NAME).map(|name| ServerName::try_from(name.to_owned()));
        let name = name.transpose().map_err(|error| var::TLS_NAME.error(describe(error)))?;
        if roots.is_none() && (is_mutual || name.is_some()) {
            return Err(var::TLS_CA.missing());
        }
        let client_roots = if is_mutual { roots.clone() } else { None };
        Ok(Self {
            acceptor: Identity::load(config)?
                .map(|identity| acceptor(identity, client_roots))
                .transpose()?,
            connector: roots.map(|roots| connector(Identity::load(config)?, roots)).transpose()?,
            name,
        })
    }

    /// Refuses settings with which some of a node's links would be in plain text, and others not.
    pub(crate) fn check(&self, listens: bool, dials: bool) -> Result<()> {
        match (&self.acceptor, &self.connector) {
            (None, Some(_)) if listens => Err(var::TLS_CERT.missing()),
            (Some(_), None) if dials => Err(var::TLS_CA.missing()),
            _ => Ok(()),
        }
    }

    /// Returns whether the node's ports take TLS.
    pub(crate) fn is_served(&self) -> bool {
        self.acceptor.is_some()
    }

    /// Returns the same settings but negotiating HTTP/1.1, for a port that browsers dial.
    pub(crate) fn for_http1(&self) -> Self {
        let acceptor = self.acceptor.as_ref().map(|acceptor| {
            let mut config = ServerConfig::clone(acceptor.config());
            config.alpn_protocols = vec![b"http/1.1".into()];
            Arc::new(config).into()
        });
        Self { acceptor, ..self.clone() }
    }

    /// Does the server's side of the handshake, if the port takes TLS and the client begins one.
    pub(crate) async fn accept(&self, mut stream: Socket) -> io::Result<Accepted> {
        let Some(acceptor) = &self.acceptor else {
            return Ok(Accepted::AsRequired(Box::new(stream)));
        };
        let mut first = [0];
        stream.stream()?.peek(&mut first).await?;
        Ok(match first {
            [HANDSHAKE] => Accepted::AsRequired(Box::new(acceptor.accept(stream).await?)),
            _ => Accepted::Unencrypted(stream),
        })
    }

    /// Does the client's side of the handshake, if this node dials by TLS.
    pub(crate) async fn connect(
        &self,
        host: &str,
        stream: TcpStream,
    ) -> Result<Box<dyn Connection>, Outage> {
        let Some(connector) = &self.connector else { return Ok(Box::new(stream)) };
        let dialled = || ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        let name = self
            .name
            .clone()
            .map_or_else(dialled, Ok)
            .map_err(|error| Outage::Denied(describe(error)))?;
        let handshake = async {
            let mut stream = connector.connect(name, stream).await?;
            // If the peer refuses our certificate, its alert arrives only after the handshake, in
            // place of its HTTP/2 settings. So wait for the first bytes.
            stream.fill_buf().await?;
            Ok(stream)
        };
        match handshake.await.map_err(io::Error::downcast::<rustls::Error>) {
            Ok(stream) => Ok(Box::new(stream)),
            Err(Ok(rustls::Error::InvalidMessage(_))) => {
                Err(Outage::Denied("it does not speak TLS".into()))
            }
            Err(Ok(error @ rustls::Error::InvalidCertificate(_))) => {
                Err(Outage::Untrusted(describe(error)))
            }
            Err(Ok(error)) => Err(Outage::Denied(format!("TLS failed: {error}"))),
            Err(Err(error)) => Err(Outage::Broken(error.to_string())),
        }
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

impl Identity {
    fn load(config: &Config) -> Result<Option<Self>> {
        let key = read(config, var::TLS_KEY, |pem| {
            PrivateKeyDer::from_pem_slice(pem)
                .map_err(|error| format!("it has no unencrypted key as PEM: {error}"))
        })?;
        match (read(config, var::TLS_CERT, certificates)?, key) {
            (Some(chain), Some(key)) => Ok(Some(Self(chain, key))),
            (Some(_), None) => Err(var::TLS_KEY.missing()),
            (None, Some(_)) => Err(var::TLS_CERT.missing()),
            (None, None) => Ok(None),
        }
    }
}

/// Builds the listening side. With `client_roots`, a client must show a certificate from one of
/// those authorities.
fn acceptor(
    Identity(chain, key): Identity,
    client_roots: Option<Arc<RootCertStore>>,
) -> Result<TlsAcceptor> {
    let clients = client_roots.map_or(Ok(WebPkiClientVerifier::no_client_auth()), |roots| {
        WebPkiClientVerifier::builder_with_provider(roots, provider()).build()
    });
    let clients = clients.map_err(|error| var::TLS_CA.error(describe(error)))?;
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let mut config = builder
        .and_then(|builder| builder.with_client_cert_verifier(clients).with_single_cert(chain, key))
        .map_err(unusable)?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config).into())
}

fn connector(identity: Option<Identity>, roots: Arc<RootCertStore>) -> Result<TlsConnector> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(unusable)?.with_root_certificates(roots);
    let mut config = match identity {
        Some(Identity(chain, key)) => {
            builder.with_client_auth_cert(chain, key).map_err(unusable)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config).into())
}

/// Returns the crypto provider. It is chosen explicitly, because a program that links gradmill may
/// have installed another default, or may link two providers and so have no default.
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Reads and parses the file that a setting names, if the setting is set.
fn read<T>(
    config: &Config,
    setting: Setting,
    parse: impl Fn(&[u8]) -> Result<T, String>,
) -> Result<Option<T>> {
    let load = |path| {
        let parsed = std::fs::read_to_string(path)
            .map_err(describe)
            .and_then(|text| parse(text.trim_start_matches('\u{feff}').as_bytes()));
        parsed.map_err(|problem| setting.error(format!("{path:?}: {problem}")))
    };
    config.get(setting).map(load).transpose()
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Vec<_> =
        CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(describe)?;
    if all.is_empty() { Err("it has no certificate as PEM".into()) } else { Ok(all) }
}

fn unusable(error: rustls::Error) -> Error {
    var::TLS_KEY.error(format!("it cannot be used with {}: {error}", var::TLS_CERT.name))
}

fn describe(error: impl fmt::Display) -> String {
    error.to_string()
}
