//! Copies what a worker contributes to a step, and hands it to the driver.
//!
//! For a server on this host, this is the only copy on the way. It is made at once, while the
//! backward pass still has the gradient in the cache, and it is kept until the step is over,
//! because a retry needs it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::codec::Codec;
use gradmill_common::device::{Cast, Context, Sum, Term, magnitude};
use gradmill_common::dtype::DType;
use gradmill_common::key::KeySpec;
use gradmill_common::optim::History;
use gradmill_common::storage::{Block, ForeignArrays, Span, TILE_BYTES, copy_non_temporal};
use gradmill_common::{Result, invalid};
use gradmill_proto::data::{BucketId, Form, KeyId, Update};
use gradmill_proto::magnitude::of_payload;
use gradmill_proto::step::{Content, Contribution};

use super::series::{Pushes, Series, State};
use crate::client::StepCall;
use crate::store::catalog::Catalog;
use crate::store::encoder::Encoder;
use crate::store::operands::{Gradients, UncheckedOperands};
use crate::store::{InlineVec, KeyList, Worker};

/// Contributions are handed to the driver in batches of about this size, so that it can send one
/// batch while the next is being copied.
const HANDOVER_BYTES: usize = 4 << 20;

/// The contributions of a step of this size would leave the cache before a server on this host
/// reads them, so they are copied past the cache.
const UNCACHED_BYTES: usize = 8 << 20;

/// What a worker may write in a step, besides its gradients.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StepWrite {
    /// Values that replace the sum of the gradients, if this worker leads the step.
    Sum,
    /// The weights that the update starts from, if this worker leads the step.
    Weights,
    /// Weights that replace the leader's, if this worker has a lower rank.
    LowestRankWeights,
}

/// What a push needs to know of one key.
pub(in crate::store) struct Target {
    /// The key's index in the catalog.
    pub(in crate::store) index: usize,
    pub(in crate::store) id: KeyId,
    pub(in crate::store) spec: Arc<KeySpec>,
}

/// Copies the contributions of one call, and hands them to the driver in batches. Dropping it hands
/// over the last batch.
pub(in crate::store) struct Packer<'a> {
    worker: &'a Worker,
    series: &'a Series,
    pub(in crate::store) state: &'a mut State,
    pub(in crate::store) priority: i32,
    ready: Vec<Contribution>,
}

impl Series {
    /// Adds sums or weights to the open step.
    pub fn write(
        &self,
        worker: &Worker,
        list: &Arc<KeyList>,
        values: ForeignArrays,
        what: StepWrite,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let catalog = worker.catalog.lock();
        let gradients =
            Gradients::new(UncheckedOperands::Borrowed(values).check(&catalog, list)?, false);
        let targets = targets(&catalog, list.members.iter().map(|member| member.index));
        let runs = catalog.runs_in_step(list);
        drop(catalog);
        let mut packer = Packer::new(worker, self, &mut state)?;
        for run in runs {
            if run.len() > 1 && what == StepWrite::Sum {
                let (payload, _) =
                    packer.pack_run(&targets[run.clone()], &gradients, run.clone())?;
                packer.add(targets[run.start].id, 0, run.len(), Content::EditedSum, payload);
                continue;
            }
            let content = match what {
                StepWrite::Sum => Content::EditedSum,
                StepWrite::Weights => Content::Weights,
                StepWrite::LowestRankWeights => Content::LowestRankWeights,
            };
            for place in run {
                let Target { id, spec, .. } = &targets[place];
                gradients.read(place, |bytes| -> Result<()> {
                    for index in 0..spec.slices() {
                        let (payload, _) =
                            packer.pack(spec.layout.dtype(), &bytes[spec.slice_bytes(index)])?;
                        packer.add(*id, index, 1, content, payload);
                    }
                    Ok(())
                })??;
            }
        }
        Ok(())
    }

    /// Like `write`, for the optimizer's state.
    ///
    /// Each key's array in `tensors` holds its state tensors one after the other, in the wide type.
    /// `steps` gives the number of steps that each key's state has had, and `None` makes its
    /// optimizer start afresh.
    pub fn write_state(
        &self,
        worker: &Worker,
        list: &KeyList,
        tensors: &ForeignArrays,
        steps: &[Option<u64>],
    ) -> Result<()> {
        let mut state = self.state.lock();
        let catalog = worker.catalog.lock();
        let mut writes = Vec::new();
        for member in &list.members {
            let entry = catalog.at(member.index);
            let bytes = tensors.bytes(member.position);
            let layout = &entry.spec.layout;
            let key = &entry.spec.key;
            let Update::Optimizer(settings) =
                catalog.step_update(entry, self.number_in(&catalog))?
            else {
                invalid!("key {key} has no optimizer, and so no state");
            };
            let history = steps[member.position]
                .map(|steps| History::resumed(&settings, steps.min(u64::MAX / 4)));
            let slots = history.map_or(0, |_| settings.state_slots());
            let size = layout.elements() * layout.dtype().wide().size();
            if bytes.len() != slots * size {
                invalid!(
                    "key {key}: its optimizer has {slots} tensors of {size} bytes, but got {} bytes",
                    bytes.len()
                );
            }
            writes.push((entry.id, entry.spec.clone(), history, bytes.chunks(size.max(1))));
        }
        drop(catalog);
        let mut packer = Packer::new(worker, self, &mut state)?;
        for (id, spec, history, slots) in writes {
            let widening = spec.layout.dtype().wide().size() / spec.layout.dtype().size();
            for index in 0..spec.slices() {
                let Range { start, end } = spec.slice_bytes(index);
                let parts = Vec::from_iter(
                    slots.clone().map(|slot| &slot[start * widening..end * widening]),
                );
                packer.add(id, index, 1, Content::State(history), parts.concat().into());
            }
        }
        Ok(())
    }

    /// Sends the sum of each key's repeated pushes.
    pub(super) fn send_repeats(&self, worker: &Worker, state: &mut State) -> Result<()> {
        let repeats = std::mem::take(&mut state.repeats);
        let targets = targets(&worker.catalog.lock(), repeats.keys().copied());
        let mut packer = Packer::new(worker, self, state)?;
        for (target, (mut total, mass)) in targets.iter().zip(repeats.into_values()) {
            let to = target.spec.layout.dtype();
            let cpu = Context::Cpu.device()?;
            if to != to.wide() {
                let mut rounded = cpu.storage().alloc(target.spec.layout.bytes())?;
                cpu.cast(&mut [Cast {
                    source: total.span(),
                    from: to.wide(),
                    target: rounded.span_mut(),
                    to,
                }])?;
                total = rounded;
            }
            packer.push_key(target, total.bytes()?, (1.0, mass), true)?;
        }
        Ok(())
    }
}

impl<'a> Packer<'a> {
    pub(in crate::store) fn new(
        worker: &'a Worker,
        series: &'a Series,
        state: &'a mut State,
    ) -> Result<Self> {
        if state.ending.is_some() {
            invalid!("the commit of the last step was interrupted, and must be finished first");
        }
        if std::mem::take(&mut state.must_retract) {
            series.tell(worker, StepCall::Retract);
        }
        Ok(Self { worker, series, state, priority: 0, ready: Vec::new() })
    }

    pub(in crate::store) fn push_run(
        &mut self,
        targets: &[Target],
        gradients: &Gradients,
        places: Range<usize>,
        weight: f64,
    ) -> Result<()> {
        let (payload, magnitude) = self.pack_run(targets, gradients, places)?;
        let mut rest = payload.clone();
        for target in targets {
            self.state.note_push(target.index);
            self.state.key(target.index).own =
                InlineVec::from([rest.split_to(target.spec.layout.bytes())]);
        }
        let content = Content::Gradient {
            form: Form::Dense,
            weight,
            mass: weight,
            magnitude,
            is_repeat: false,
        };
        self.add(targets[0].id, 0, targets.len(), content, payload);
        Ok(())
    }

    /// Contributes each slice of one key's gradient. `weight` is the gradient's factor in the sum,
    /// and `mass` is what it adds to the divisor of a mean.
    pub(in crate::store) fn push_key(
        &mut self,
        target: &Target,
        gradient: &[u8],
        (weight, mass): (f64, f64),
        is_repeat: bool,
    ) -> Result<()> {
        let Target { index, id, spec } = target;
        let dtype = spec.layout.dtype();
        let coded = self.encode(target, gradient, weight)?;
        self.state.key(*index).own.clear();
        for slice in 0..spec.slices() {
            let bytes = spec.slice_bytes(slice);
            let (exact, largest) = self.pack(dtype, &gradient[bytes.clone()])?;
            self.state.key(*index).own.push(exact.clone());
            let (form, payload, magnitude) = match &coded {
                None => (Form::Dense, exact, largest),
                Some((codec, all, largest)) => {
                    let start = codec.bytes(bytes.start / dtype.size());
                    let end = codec.bytes(bytes.end / dtype.size());
                    (Form::Coded(*codec), all.slice(start..end), *largest)
                }
            };
            let content = Content::Gradient { form, weight, mass, magnitude, is_repeat };
            self.add(*id, slice, 1, content, payload);
        }
        Ok(())
    }

    /// Returns the compressed gradient with its largest magnitude, if the key has a codec.
    fn encode(
        &mut self,
        target: &Target,
        gradient: &[u8],
        weight: f64,
    ) -> Result<Option<(Codec, Bytes, f64)>> {
        let catalog = self.worker.catalog.lock();
        let entry = catalog.at(target.index);
        let Some(encoder) = catalog.codecs(entry).0 else { return Ok(None) };
        let must_fit = !catalog.has_optimizer(&target.spec.key)?;
        drop(catalog);
        // Work on a copy of the residual, because a step that is not applied must leave the
        // residual as it was.
        let residual = match self.state.residuals.get(&target.index) {
            Some((_, fork)) => fork.clone(),
            None => encoder.residual.lock().fork()?,
        };
        self.state.residuals.insert(target.index, (encoder.residual.clone(), residual.clone()));
        let codec = encoder.codec;
        let coded = Encoder { residual, ..encoder }.encode(gradient, weight, must_fit)?;
        Ok(coded.map(|coded| {
            (codec, coded.clone(), of_payload(&target.spec, Form::Coded(codec), &coded))
        }))
    }

    /// Adds a further push of a key to this worker's sum of that key's repeated pushes.
    pub(in crate::store) fn add_repeat(
        &mut self,
        target: &Target,
        gradient: &[u8],
        weight: f64,
    ) -> Result<()> {
        let layout = &target.spec.layout;
        let cpu = Context::Cpu.device()?;
        let earlier = self.state.repeats.remove(&target.index);
        let resume = earlier.is_some();
        let (mut total, mass) = match earlier {
            Some(earlier) => earlier,
            None => (cpu.storage().alloc(layout.elements() * layout.dtype().wide().size())?, 0.0),
        };
        let terms = vec![Term { elements: Span::Host(gradient), codec: None, weight }];
        cpu.sum(&mut [Sum {
            dtype: layout.dtype(),
            terms,
            total: &mut total,
            resume,
            divisor: None,
        }])?;
        self.state.repeats.insert(target.index, (total, mass + weight));
        Ok(())
    }

    /// Returns a copy of `source`, with its largest magnitude.
    fn pack(&self, dtype: DType, source: &[u8]) -> Result<(Bytes, f64)> {
        let mut block = self.alloc(source.len())?;
        let largest = self.copy(dtype, source, block.bytes_mut()?);
        Ok((Arc::new(block).lend()?, largest))
    }

    /// Like `pack`, for the concatenated gradients of the keys at `places`.
    fn pack_run(
        &self,
        targets: &[Target],
        gradients: &Gradients,
        places: Range<usize>,
    ) -> Result<(Bytes, f64)> {
        let mut block =
            self.alloc(targets.iter().map(|target| target.spec.layout.bytes()).sum())?;
        let mut rest = block.bytes_mut()?;
        let mut largest = 0.0_f64;
        for (place, Target { spec, .. }) in places.zip(targets) {
            let own = rest.split_off_mut(..spec.layout.bytes()).unwrap_or_default();
            let of_key =
                gradients.read(place, |bytes| self.copy(spec.layout.dtype(), bytes, own))?;
            largest = largest.max(of_key);
        }
        Ok((Arc::new(block).lend()?, largest))
    }

    fn alloc(&self, bytes: usize) -> Result<Block> {
        self.worker.driver.sharing.gradients.alloc(bytes)
    }

    /// Copies `source` and returns its largest magnitude. It works tile by tile, so that each tile
    /// is measured while it is in the cache.
    fn copy(&self, dtype: DType, source: &[u8], target: &mut [u8]) -> f64 {
        let is_large =
            self.state.recent_step_bytes >= UNCACHED_BYTES && source.len() >= TILE_BYTES / 8;
        let tile = |(source, target): (&[u8], &mut [u8])| {
            if is_large {
                copy_non_temporal(source, target)
            } else {
                target.copy_from_slice(source)
            }
            magnitude(dtype, [source])
        };
        source.chunks(TILE_BYTES).zip(target.chunks_mut(TILE_BYTES)).map(tile).fold(0.0, f64::max)
    }

    pub(in crate::store) fn add(
        &mut self,
        key: KeyId,
        index: usize,
        keys: usize,
        content: Content,
        payload: Bytes,
    ) {
        let bucket = BucketId { key, index: index as u32 };
        let keys = keys as u32;
        let priority = self.priority;
        let before = self.state.step_bytes;
        self.state.step_bytes += payload.len();
        let part = match self.state.pushes {
            Pushes::InPart(part) if !content.is_leaders() => Some(part),
            _ => None,
        };
        self.ready.push(Contribution {
            sequence: 0,
            bucket,
            keys,
            priority,
            part,
            content,
            payload,
        });
        if before / HANDOVER_BYTES != self.state.step_bytes / HANDOVER_BYTES {
            self.hand_over();
        }
    }

    fn hand_over(&mut self) {
        if !self.ready.is_empty() {
            self.series.tell(self.worker, StepCall::Contribute(std::mem::take(&mut self.ready)));
        }
    }
}

impl Drop for Packer<'_> {
    fn drop(&mut self) {
        self.hand_over();
    }
}

/// Refuses a push that would make the sum of a step with parts depend on which worker ran which
/// part.
pub(in crate::store) fn check_suits_parts(
    state: &State,
    catalog: &Catalog,
    target: &Target,
) -> Result<()> {
    let key = &target.spec.key;
    let codec = || catalog.codecs(catalog.at(target.index)).0.map(|encoder| encoder.codec);
    match state.pushes {
        Pushes::OutsideParts => {
            invalid!(
                "this step has parts, so key {key} is pushed inside the loop over step.parts()"
            )
        }
        Pushes::InPart(_) if codec().is_some_and(|codec| codec.has_residual()) => invalid!(
            "key {key} has a codec with a residual, which would depend on who ran which part; use fp16 or bf16"
        ),
        _ => Ok(()),
    }
}

pub(in crate::store) fn targets(
    catalog: &Catalog,
    indices: impl Iterator<Item = usize>,
) -> Vec<Target> {
    indices
        .map(|index| Target {
            index,
            id: catalog.at(index).id,
            spec: catalog.at(index).spec.clone(),
        })
        .collect()
}
