//! Describes a call on rows: what it does, and what it returns for an id that has no row.

use gradmill_common::{Result, invalid};

/// What a call on rows does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Pull { will_wait: bool },
    Push,
    Set,
    Delete,
}

/// What a pull returns for an id that has no row in its table. Parses from `init` and `zeros`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Missing {
    /// The initial value that the row would have.
    #[default]
    Initial,
    /// Zeros.
    Zeros,
}

impl std::str::FromStr for Missing {
    type Err = gradmill_common::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "init" => Ok(Self::Initial),
            "zeros" => Ok(Self::Zeros),
            _ => invalid!("missing is \"init\" or \"zeros\", not {text:?}"),
        }
    }
}
