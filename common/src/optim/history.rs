//! What an optimizer's state means. Checkpoints hold these types, so their names must stay.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Convention, Rule, Settings, Step};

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

/// Optimizers of the same kind can go on from each other's state.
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
    /// Plain SGD builds up none.
    has_state: bool,
}

impl History {
    /// Before the first step.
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

    /// For state that has been built up elsewhere, in so many steps.
    pub fn resumed(settings: &Settings, steps: u64) -> Self {
        Self { steps, has_state: settings.state_slots() > 0, ..Self::new(settings) }
    }

    /// How many steps it has counted.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Whether the state means the same under these settings.
    pub fn suits(&self, settings: &Settings) -> bool {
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

    /// Whether its count can go on rising, as that of a damaged file might not.
    pub fn is_plausible(&self) -> bool {
        self.steps < u64::MAX / 2
    }

    /// Whether it has counted more steps than `other`.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        self.steps > other.steps
    }

    /// Works out the next step, without counting it.
    pub fn next_step(&self, settings: &Settings, scale: f64) -> Step {
        Step::new(settings, self.steps + 1, !self.has_state, scale)
    }

    /// Counts a step that is taken.
    pub fn count(&mut self, step: &Step) {
        self.steps += 1;
        self.has_state |= step.state_slots() > 0;
    }
}
