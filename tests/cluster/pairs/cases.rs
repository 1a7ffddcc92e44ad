//! Chooses a short list of jobs in which every value of each feature meets every value of each
//! other feature.

use std::collections::BTreeSet;
use std::time::Duration;

use gradmill::{Codec, DType, Mode};
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};

use super::model::Rule;

/// The grace period outlasts the test, so no push is dropped.
const QUORUM: Mode = Mode::Quorum { pushes: 1, grace: Duration::from_secs(1000) };
const MODES: [Mode; 4] = [Mode::Sync, Mode::Async, Mode::Stale(1), QUORUM];
const RULES: [Rule; 9] = [
    Rule::None,
    Rule::Momentum,
    Rule::Clipped,
    Rule::Nesterov,
    Rule::AdaGrad,
    Rule::RmsProp,
    Rule::Adam,
    Rule::AdamW,
    Rule::Ftrl,
];
const DTYPES: [DType; 6] =
    [DType::F32, DType::F64, DType::F16, DType::Bf16, DType::I32, DType::I64];
const KINDS: [Kind; 4] = [Kind::Dense, Kind::RowsOfDense, Kind::Table, Kind::EvictingTable];
const UNITS: [Unit; 3] = [Unit::Round, Unit::Step, Unit::StepInParts];
const CHECKPOINTS: [Checkpoint; 3] = [Checkpoint::None, Checkpoint::Full, Checkpoint::Delta];

/// How many values each feature has, in the order of [`Case`]'s fields.
const VALUE_COUNTS: [usize; 13] = [
    MODES.len(),
    RULES.len(),
    DTYPES.len(),
    1 + Codec::ALL.len(),
    KINDS.len(),
    UNITS.len(),
    CHECKPOINTS.len(),
    2,
    2,
    2,
    2,
    2,
    2,
];

/// For each feature, the index of its value.
type Choice = [usize; VALUE_COUNTS.len()];

/// Two features, each as its index and the index of its value.
type Pair = [(usize, usize); 2];

/// What the key is, and how it is pushed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Dense,
    RowsOfDense,
    Table,
    EvictingTable,
}

/// Whether the key is updated in rounds or in steps.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Unit {
    Round,
    Step,
    StepInParts,
}

/// What the job saves, and later loads.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Checkpoint {
    None,
    Full,
    Delta,
}

/// The features of one job.
#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub mode: Mode,
    pub rule: Rule,
    pub dtype: DType,
    pub codec: Option<Codec>,
    pub kind: Kind,
    pub unit: Unit,
    pub checkpoint: Checkpoint,
    pub on_gpu: bool,
    pub shares_memory: bool,
    pub is_replicated: bool,
    pub has_tls: bool,
    pub moves_shards: bool,
    pub has_snapshot: bool,
}

impl Kind {
    pub fn is_table(self) -> bool {
        matches!(self, Self::Table | Self::EvictingTable)
    }
}

impl Case {
    fn of([mode, rule, dtype, codec, kind, unit, checkpoint, switches @ ..]: Choice) -> Self {
        let [on_gpu, shares_memory, is_replicated, has_tls, moves_shards, has_snapshot] =
            switches.map(|value| value == 1);
        Self {
            mode: MODES[mode],
            rule: RULES[rule],
            dtype: DTYPES[dtype],
            codec: codec.checked_sub(1).map(|index| Codec::ALL[index]),
            kind: KINDS[kind],
            unit: UNITS[unit],
            checkpoint: CHECKPOINTS[checkpoint],
            on_gpu,
            shares_memory,
            is_replicated,
            has_tls,
            moves_shards,
            has_snapshot,
        }
    }

    /// If two features of the case conflict, returns two words that the error must contain.
    pub fn refusal(&self) -> Option<[String; 2]> {
        let is_integer = !self.dtype.is_float();
        let suits_steps = match self.unit {
            Unit::Round => true,
            Unit::Step => matches!(self.mode, Mode::Sync | Mode::Async),
            Unit::StepInParts => self.mode == Mode::Sync,
        };
        let has_residual = self.codec.is_some_and(|codec| codec.has_residual());

        if is_integer && self.kind.is_table() {
            Some(["table".into(), self.dtype.to_string()])
        } else if is_integer && self.rule != Rule::None {
            Some(["optimiz".into(), self.dtype.to_string()])
        } else if self.rule == Rule::Clipped && self.mode != Mode::Sync {
            Some(["clip_norm".into(), self.mode.to_string()])
        } else if !suits_steps {
            Some(["steps".into(), self.mode.to_string()])
        } else if self.unit == Unit::StepInParts && has_residual {
            Some(["part".into(), "residual".into()])
        } else {
            None
        }
    }
}

/// Returns the cases. A refused job tests nothing else, so each refused pair has a case to itself.
/// The others are chosen greedily, each to cover as many of the remaining pairs as it can.
pub fn all() -> Vec<Case> {
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let alone = |pair| Case::of(with_pair(Choice::default(), pair));
    let (mut uncovered, refused): (BTreeSet<_>, BTreeSet<_>) =
        every_pair().into_iter().partition(|&pair| alone(pair).refusal().is_none());

    let mut cases = Vec::from_iter(refused.into_iter().map(alone));
    while let Some(&pair) = uncovered.iter().choose(&mut rng) {
        let draw = || with_pair(VALUE_COUNTS.map(|count| rng.random_range(0..count)), pair);
        let best = std::iter::repeat_with(draw)
            .filter(|&choice| Case::of(choice).refusal().is_none())
            .take(200)
            .max_by_key(|&choice| pairs_in(choice).filter(|pair| uncovered.contains(pair)).count())
            .unwrap();
        for covered in pairs_in(best) {
            uncovered.remove(&covered);
        }
        cases.push(Case::of(best));
    }
    cases
}

fn every_pair() -> Vec<Pair> {
    let values_of = |feature: usize| (0..VALUE_COUNTS[feature]).map(move |value| (feature, value));
    let mut pairs = Vec::new();
    for one in (0..VALUE_COUNTS.len()).flat_map(values_of) {
        pairs.extend((0..one.0).flat_map(values_of).map(|other| [one, other]));
    }
    pairs
}

fn pairs_in(choice: Choice) -> impl Iterator<Item = Pair> {
    (0..choice.len()).flat_map(move |one| {
        (0..one).map(move |other| [one, other].map(|feature| (feature, choice[feature])))
    })
}

fn with_pair(mut choice: Choice, pair: Pair) -> Choice {
    for (feature, value) in pair {
        choice[feature] = value;
    }
    choice
}
