//! Describes an optimizer's state: which kind of optimizer built it up, and in how many steps.
//! Checkpoints serialise these types, so the names of their fields and variants must not change.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Convention, Rule, Settings, UpdateScalars};

/// A [`Rule`] without its settings.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Family {
    Sgd,
    AdaGrad,
    RowWiseAdaGrad,
    RmsProp,
    Adam,
    Ftrl,
}

/// The family and convention of an optimizer. Optimizers of the same kind can continue from each
/// other's state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateKind(Family, Convention);

impl fmt::Display for StateKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:?} in the {:?} convention", self.0, self.1).to_lowercase())
    }
}

/// The steps that have built up the state of a slice or a partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    family: Family,
    convention: Convention,
    steps: u64,
    /// Whether any step has written state. Plain SGD never does.
    has_state: bool,
}

impl History {
    /// Returns the history before the first step.
    pub fn new(settings: &Settings) -> Self {
        let family = match settings.rule {
            Rule::Sgd { .. } => Family::Sgd,
            Rule::AdaGrad { .. } => Family::AdaGrad,
            Rule::RowWiseAdaGrad { .. } => Family::RowWiseAdaGrad,
            Rule::RmsProp { .. } => Family::RmsProp,
            Rule::Adam { .. } => Family::Adam,
            Rule::Ftrl { .. } => Family::Ftrl,
        };
        Self { family, convention: settings.convention, steps: 0, has_state: false }
    }

    /// Returns the history of state that was built up elsewhere, in `steps` steps.
    pub fn resumed(settings: &Settings, steps: u64) -> Self {
        Self { steps, has_state: settings.state_slots() > 0, ..Self::new(settings) }
    }

    /// The number of steps so far.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Whether an optimizer with these settings can continue from this state.
    pub fn is_compatible_with(&self, settings: &Settings) -> bool {
        self.kind() == Self::new(settings).kind()
    }

    /// The kind of optimizer that has taken these steps.
    pub fn kind(&self) -> StateKind {
        StateKind(self.family, self.convention)
    }

    /// Whether the state is one number for each row.
    pub fn is_row_wise(&self) -> bool {
        self.family == Family::RowWiseAdaGrad
    }

    /// Whether the step count is far from overflowing. A damaged file might hold a count that is
    /// not.
    pub fn is_plausible(&self) -> bool {
        self.steps < u64::MAX / 2
    }

    /// Whether this history has more steps than `other`.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        self.steps > other.steps
    }

    /// Computes the scalars of the next step, without counting the step.
    pub fn next_step(&self, settings: &Settings, scale: f64) -> UpdateScalars {
        UpdateScalars::new(settings, self.steps + 1, !self.has_state, scale)
    }

    /// Records that a step has been taken with these `scalars`.
    pub fn record_step(&mut self, scalars: &UpdateScalars) {
        self.steps += 1;
        self.has_state |= scalars.state_slots() > 0;
    }
}
