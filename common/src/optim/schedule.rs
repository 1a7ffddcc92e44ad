//! Numbers that may change from round to round.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A learning rate or momentum: a constant, or a function of the key's round, counted from 0.
#[derive(Clone)]
pub struct Schedule(Kind);

#[derive(Clone)]
enum Kind {
    Constant(f64),
    Function(Arc<dyn Fn(u64) -> f64 + Send + Sync>),
}

impl Schedule {
    /// A schedule that calls `function` on the pushing thread. The function's result should depend
    /// on the round alone.
    pub fn from_fn(function: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Self {
        Self(Kind::Function(Arc::new(function)))
    }

    /// The value in `round`.
    pub fn at(&self, round: u64) -> f64 {
        match &self.0 {
            Kind::Constant(value) => *value,
            Kind::Function(function) => function(round),
        }
    }
}

impl From<f64> for Schedule {
    fn from(value: f64) -> Self {
        Self(Kind::Constant(value))
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Constant(value) => value.fmt(f),
            Kind::Function(_) => f.write_str("<function>"),
        }
    }
}

impl Serialize for Schedule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Kind::Constant(value) => value.serialize(serializer),
            Kind::Function(_) => Err(serde::ser::Error::custom("a function cannot be serialised")),
        }
    }
}

impl<'de> Deserialize<'de> for Schedule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        f64::deserialize(deserializer).map(Self::from)
    }
}
