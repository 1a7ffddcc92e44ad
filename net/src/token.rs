//! The secret that the nodes of a job share.

use gradmill_common::Result;
use http::HeaderValue;
use http::header::{AUTHORIZATION, HeaderMap};
use subtle::ConstantTimeEq;

use crate::config::var;

/// A job's token. It does not show in `Debug` output.
#[derive(Debug, Clone)]
pub struct Token(HeaderValue);

impl Token {
    pub(crate) fn new(secret: &str) -> Result<Self> {
        let mut header = HeaderValue::try_from(format!("Bearer {secret}"))
            .map_err(|_| var::TOKEN.error("it must not hold control characters"))?;
        header.set_sensitive(true);
        Ok(Self(header))
    }

    /// Returns a new secret of 128 random bits, in hexadecimal.
    pub fn generate() -> String {
        format!("{:032x}", rand::random::<u128>())
    }

    pub(crate) fn add_to(&self, headers: &mut HeaderMap) {
        headers.insert(AUTHORIZATION, self.0.clone());
    }

    /// Compares an `authorization` header with the token, in constant time.
    pub(crate) fn matches(&self, header: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(header).into()
    }
}
