//! What proves that a connection is that of the process which holds a rank.

use std::fmt;

use sha2::{Digest, Sha256};

/// A secret that a node draws at its start, and shows only to those whom it dials.
///
/// Every node is told the others' incarnations, so these could prove nothing themselves.
#[derive(Clone, Copy)]
pub struct Credential(pub u64);

impl Credential {
    /// The name by which the job knows the process.
    pub fn incarnation(self) -> u64 {
        let digest = Sha256::digest(self.0.to_le_bytes());
        u64::from_le_bytes(std::array::from_fn(|index| digest[index]))
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Credential(of {:016x})", self.incarnation())
    }
}
