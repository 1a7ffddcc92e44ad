//! The network layer: the gRPC streams that carry the messages of `gradmill_proto`, a node's
//! settings, and its session with the scheduler. This crate is internal: depend on `gradmill`
//! instead.
//!
//! The layer delivers messages in order while a connection lasts, and redials when it breaks. It
//! never resends. Resending, and counting a resent message only once, are left to the state
//! machines, because only they know which requests have taken effect.

mod accept;
mod access;
mod address;
pub mod config;
mod exchange;
pub mod exposition;
mod framing;
mod gather;
mod link;
mod listen;
pub mod log;
pub mod member;
pub mod memory;
mod migration;
mod node_config;
mod outage;
mod outbox;
mod parcel;
mod permits;
mod reachability;
mod rope;
pub mod runtime;
mod serve;
pub mod shared;
mod socket;
mod tls;
mod token;
mod web;

pub use self::access::Access;
pub use self::address::Address;
pub use self::exchange::ExchangeEvent;
pub use self::framing::{Inbound, MAX_CONTROL_BYTES, MAX_DATA_BYTES, Outbound, outbound, stowing};
pub use self::link::{Dialer, LinkEvent};
pub use self::listen::{Listener, address_towards};
pub use self::migration::{Migration, Thread};
pub use self::node_config::{GatewayConfig, NodeConfig};
pub use self::outage::Outage;
pub use self::outbox::Outbox;
pub use self::parcel::{Fragments, Parcel};
pub use self::permits::raise_descriptor_limit;
pub use self::reachability::Reachability;
pub use self::serve::Serving;
pub use self::tls::Tls;
pub use self::token::Token;

/// The HTTP/2 frame size. It is large enough that a slice always travels in one frame, and so
/// arrives in one buffer.
const MAX_FRAME_BYTES: u32 = 2 << 20;

/// The HTTP/2 flow-control window. It is large enough never to be the limit, because receipts and
/// TCP do the flow control.
const HTTP2_WINDOW_BYTES: u32 = 64 << 20;
