//! A short list of jobs in which every value of each feature meets every value of each other.

use std::collections::BTreeSet;
use std::time::Duration;

use gradmill::{Codec, DType, Mode};
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};

use super::model::Rule;

/// The grace outlasts the test, so no push is dropped.
const QUORUM: Mode = Mode::Quorum { pushes: 1, grace: Duration::from_secs(1000) };
const MODES: [Mode; 4] = [Mode::Sync, Mode::Async, Mode::Stale(1), QUORUM];
const DTYPES: [DType; 6] =
    [DType::F32, DType::F64, DType::F16, DType::Bf16, DType::I32, DType::I64];
const KINDS: [Kind; 3] = [Kind::Dense, Kind::RowsOfDense, Kind::Table];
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

/// How many values each feature has, in the order of [`Case`]'s fields.
const VALUES: [usize; 10] =
    [MODES.len(), RULES.len(), DTYPES.len(), 1 + Codec::ALL.len(), KINDS.len(), 2, 2, 2, 2, 2];

/// The number of each feature's value.
type Choice = [usize; VALUES.len()];

/// Two features, each with a value.
type Pair = [(usize, usize); 2];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Dense,
    RowsOfDense,
    Table,
}

#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub mode: Mode,
    pub rule: Rule,
    pub dtype: DType,
    pub codec: Option<Codec>,
    pub kind: Kind,
    pub on_gpu: bool,
    pub shares_memory: bool,
    pub is_replicated: bool,
    pub has_checkpoint: bool,
    pub has_tls: bool,
}

impl Case {
    fn of([mode, rule, dtype, codec, kind, switches @ ..]: Choice) -> Self {
        let [on_gpu, shares_memory, is_replicated, has_checkpoint, has_tls] =
            switches.map(|on| on == 1);
        let (mode, rule, dtype, kind) = (MODES[mode], RULES[rule], DTYPES[dtype], KINDS[kind]);
        let codec = codec.checked_sub(1).map(|index| Codec::ALL[index]);
        Self {
            mode,
            rule,
            dtype,
            codec,
            kind,
            on_gpu,
            shares_memory,
            is_replicated,
            has_checkpoint,
            has_tls,
        }
    }

    /// For each pair in it that makes no sense, the words of its refusal.
    pub fn refusals(&self) -> Vec<[String; 2]> {
        let is_integer = !self.dtype.is_float();
        let all = [
            (is_integer && self.kind == Kind::Table, "table", self.dtype.to_string()),
            (is_integer && self.rule != Rule::None, "optimiz", self.dtype.to_string()),
            (
                self.rule == Rule::Clipped && self.mode != Mode::Sync,
                "clip_norm",
                self.mode.to_string(),
            ),
        ];
        all.into_iter()
            .filter(|(holds, ..)| *holds)
            .map(|(_, one, other)| [one.into(), other])
            .collect()
    }
}

fn pairs_in(choice: Choice) -> impl Iterator<Item = Pair> {
    (0..choice.len()).flat_map(move |one| {
        (0..one).map(move |other| [one, other].map(|feature| (feature, choice[feature])))
    })
}

fn with(mut choice: Choice, pair: Pair) -> Choice {
    pair.into_iter().for_each(|(feature, value)| choice[feature] = value);
    choice
}

/// A refusal tests nothing else, so each pair that is refused has a case to itself.
pub fn all() -> Vec<Case> {
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let values = |feature: usize| (0..VALUES[feature]).map(move |value| (feature, value));
    let every = || (0..VALUES.len()).flat_map(values);
    let pairs = every().flat_map(|one| {
        every().filter(move |other| other.0 < one.0).map(move |other| [one, other])
    });
    let alone = |pair| Case::of(with(Choice::default(), pair));
    let (mut open, refused): (BTreeSet<_>, _) =
        pairs.partition(|&pair| alone(pair).refusals().is_empty());

    let mut cases = Vec::from_iter(refused.into_iter().map(alone));
    while let Some(&pair) = open.iter().choose(&mut rng) {
        let random =
            std::iter::repeat_with(|| with(VALUES.map(|count| rng.random_range(0..count)), pair));
        let valid = random.filter(|&choice| Case::of(choice).refusals().is_empty()).take(200);
        let best = valid
            .max_by_key(|&choice| pairs_in(choice).filter(|pair| open.contains(pair)).count())
            .unwrap();
        for covered in pairs_in(best) {
            open.remove(&covered);
        }
        cases.push(Case::of(best));
    }
    cases
}
