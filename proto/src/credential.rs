//! The secret that proves that a connection comes from the process which holds a rank.

use std::fmt;

use sha2::{Digest, Sha256};

/// A secret that a node draws when it starts, and shows only to the nodes that it dials.
///
/// An incarnation could not serve as proof, because every node is told those of the others.
#[derive(Clone, Copy)]
pub struct Credential(pub u64);

impl Credential {
    /// Returns the public id by which the job knows the process, which is a hash of the secret.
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
