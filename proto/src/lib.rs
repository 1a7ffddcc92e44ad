//! The messages that nodes send to each other. This crate is internal: depend on `gradmill`
//! instead.
//!
//! The `.proto` files beside this crate are the reference for the protocol, and [`cluster`] and
//! [`v1`] are generated from them. State machines use the types of the other modules instead. Each
//! of those modules has its conversion to and from the generated types beside it, which checks
//! everything that comes in. The docs of those types are brief, and the `.proto` files have the
//! details.

mod bucket;
pub mod codec;
pub mod collective;
pub mod control;
mod credential;
pub mod data;
pub mod figures;
pub mod job;
pub mod journal;
pub mod log;
pub mod magnitude;
pub mod status;
pub mod step;
pub mod version;
mod wire;

pub use self::credential::Credential;

/// The protocol between nodes. It may change in any release, so [`cluster::VERSION`] is checked
/// when a node joins.
#[allow(missing_docs, clippy::large_enum_variant, reason = "the code is generated")]
pub mod cluster {
    include!(concat!(env!("OUT_DIR"), "/gradmill.cluster.rs"));

    /// The version of the protocol. Raise it with every change that an older node could misread.
    pub const VERSION: u32 = 8;

    /// The HTTP path of `Scheduler.Session`.
    pub const SESSION_PATH: &str = "/gradmill.cluster.Scheduler/Session";

    /// The HTTP path of `Server.Exchange`.
    pub const EXCHANGE_PATH: &str = "/gradmill.cluster.Server/Exchange";
}

/// The gateway's API, for clients in any language. It may gain things, but never changes or loses
/// any.
#[allow(missing_docs, clippy::large_enum_variant, reason = "the code is generated")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/gradmill.v1.rs"));
}

/// Both protocols as an encoded `FileDescriptorSet`, for gRPC's reflection service.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
