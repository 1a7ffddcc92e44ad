//! What nodes say to each other. This crate is internal: depend on `gradmill` instead.
//!
//! The `.proto` files beside this crate are the reference, and [`cluster`] and [`v1`] are generated from
//! them. State machines see the types of the other modules. Each of those has its conversion beside it,
//! which checks all that comes in. A field is explained only where the `.proto` file does not.

pub mod codec;
#[allow(missing_docs)]
pub mod collective;
#[allow(missing_docs)]
pub mod control;
mod credential;
#[allow(missing_docs)]
pub mod data;
pub mod figures;
#[allow(missing_docs)]
pub mod job;
pub mod journal;
#[allow(missing_docs)]
pub mod log;
#[allow(missing_docs)]
pub mod magnitude;
#[allow(missing_docs)]
pub mod status;
#[allow(missing_docs)]
pub mod step;
pub mod version;
mod wire;

pub use self::credential::Credential;

/// The protocol between nodes. It may change in any release, so [`cluster::VERSION`] is checked
/// when a node joins.
#[allow(missing_docs, clippy::large_enum_variant)]
pub mod cluster {
    include!(concat!(env!("OUT_DIR"), "/gradmill.cluster.rs"));

    /// Raised with every change that an older node could misread.
    pub const VERSION: u32 = 7;

    /// The HTTP path of `Scheduler.Session`.
    pub const SESSION_PATH: &str = "/gradmill.cluster.Scheduler/Session";

    /// The HTTP path of `Server.Exchange`.
    pub const EXCHANGE_PATH: &str = "/gradmill.cluster.Server/Exchange";
}

/// The gateway's API, for clients in any language. It only ever grows.
#[allow(missing_docs, clippy::large_enum_variant)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/gradmill.v1.rs"));
}

/// All of the above as an encoded `FileDescriptorSet`, for gRPC's reflection service.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
