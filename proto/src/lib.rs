//! The wire protocol of gradmill. The `.proto` files beside this crate are its reference.
//!
//! This crate is internal: depend on `gradmill` instead.

pub mod codec;

/// The protocol between nodes. It may change in any release, so [`cluster::VERSION`] is checked
/// when a node joins.
#[allow(missing_docs, clippy::large_enum_variant)]
pub mod cluster {
    include!(concat!(env!("OUT_DIR"), "/gradmill.cluster.rs"));

    /// Raised with every change that an older node could misread.
    pub const VERSION: u32 = 4;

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
