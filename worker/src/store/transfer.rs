//! Pushes and pulls: checked, and then queued on the engine behind the work on their arrays.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use gradmill_common::engine::{Engine, Op, Property, WaitGuard};
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::ndarray::NDArray;
use gradmill_common::storage::ForeignArrays;
use gradmill_common::{Result, invalid};
use gradmill_proto::data::Update;
use parking_lot::{Mutex, MutexGuard};

use super::backlog::Claim;
use super::catalog::{Catalog, KeyList};
use super::compression::Encoder;
use super::operands::{Given, Gradients, Operands};
use super::outputs::Outputs;
use super::{Arrays, Caller, Few, Keys, Missing, Pending, Series, Worker};
use crate::CallName;
use crate::client::{Call, Contribution, Delivery, Item};

/// A push or pull with options: `kv.transfer().priority(1).push("w", &gradient)`.
///
/// Its verbs are those of [`Worker`].
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Transfer<'w> {
    pub(super) worker: &'w Worker,
    priority: i32,
    /// One for each key, in place of that.
    priorities: Option<&'w [i32]>,
    pub(super) weight: f64,
    pub(super) missing: Missing,
    is_exact: bool,
    /// Where its pushes go, if not to the open step or to rounds.
    series: Option<&'w Arc<Series>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Push,
    Pull,
    PushPull,
    Broadcast,
}

impl Verb {
    fn of(has_values: bool, has_outs: bool) -> Self {
        match (has_values, has_outs) {
            (false, true) => Self::Pull,
            (true, true) => Self::PushPull,
            (_, false) => Self::Push,
        }
    }
}

/// The part in a call of one key, or of a run of small ones.
struct Part {
    item: Item,
    /// Those of its keys, among the members of the call's list.
    places: Range<usize>,
    encoder: Option<Encoder>,
}

impl<'w> Transfer<'w> {
    pub(super) fn new(worker: &'w Worker) -> Self {
        Self {
            worker,
            priority: 0,
            priorities: None,
            weight: 1.0,
            missing: Missing::Initial,
            is_exact: false,
            series: None,
        }
    }

    /// Larger goes first: in the engine, and on the wire in both directions. It never reorders the
    /// calls on one key. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, priorities: None, ..self }
    }

    /// A [`priority`](Self::priority) for each key of the call. Small keys that share a bucket go
    /// together, with the largest of theirs.
    pub fn priorities(self, priorities: &'w [i32]) -> Self {
        Self {
            priorities: Some(priorities),
            priority: priorities.iter().copied().max().unwrap_or(0),
            ..self
        }
    }

    /// The factor of these gradients in their rounds, such as the size of the batch. A key with
    /// `Reduce::Mean` divides by the sum of these. 0 abstains, and the default is 1.
    pub fn weight(self, weight: f64) -> Self {
        Self { weight, ..self }
    }

    /// Makes it a collective: it leaves out the keys' compression and, like a barrier, can go by
    /// without a worker that is being replaced.
    #[doc(hidden)]
    pub fn exact(self) -> Self {
        Self { is_exact: true, ..self }
    }

    /// Makes its pushes a part of the open step of `series`.
    #[doc(hidden)]
    pub fn in_series(self, series: &'w Arc<Series>) -> Self {
        Self { series: Some(series), ..self }
    }

    /// The series that takes its pushes, if any does.
    pub(super) fn series(self, catalog: &Catalog) -> Option<Arc<Series>> {
        self.series.or(catalog.open_step.as_ref()).filter(|_| !self.is_exact).cloned()
    }

    /// See [`Worker::push`].
    pub fn push<'a>(self, keys: impl Keys, values: impl Arrays<'a>) -> Result<()> {
        self.on_arrays(Verb::Push, keys.into_keys(), Some(&values.into_arrays()), None, false)
            .map(drop)
    }

    /// See [`Worker::abstain`].
    pub fn abstain(self, keys: impl Keys) -> Result<()> {
        self.on_arrays(Verb::Push, keys.into_keys(), None, None, false).map(drop)
    }

    /// See [`Worker::pull`].
    pub fn pull<'a>(self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<Delivery> {
        self.on_arrays(Verb::Pull, keys.into_keys(), None, Some(&outs.into_arrays()), true)?.wait()
    }

    /// See [`Worker::pull_async`].
    pub fn pull_async<'a>(self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<Pending> {
        self.on_arrays(Verb::Pull, keys.into_keys(), None, Some(&outs.into_arrays()), false)
    }

    /// See [`Worker::pushpull`].
    pub fn pushpull<'a>(
        self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Delivery> {
        self.pushpull_to_wait_for(keys, values, outs)?.wait()
    }

    /// `pushpull` up to its wait. Once this has succeeded, the turn is used.
    #[doc(hidden)]
    pub fn pushpull_to_wait_for<'a>(
        self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        let (values, outs) = (values.into_arrays(), outs.into_arrays());
        self.on_arrays(Verb::PushPull, keys.into_keys(), Some(&values), Some(&outs), true)
    }

    /// See [`Worker::pushpull_async`].
    pub fn pushpull_async<'a>(
        self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        let (values, outs) = (values.into_arrays(), outs.into_arrays());
        self.on_arrays(Verb::PushPull, keys.into_keys(), Some(&values), Some(&outs), false)
    }

    /// Pushes `values`, pulls into `outs`, or both, with one array for each of some distinct keys. The
    /// engine knows nothing of the arrays, so the caller must leave them alone until the call is over.
    #[doc(hidden)]
    pub fn exchange_borrowed(
        self,
        keys: &Arc<KeyList>,
        values: Option<ForeignArrays>,
        outs: Option<ForeignArrays>,
        will_wait: bool,
    ) -> Result<Pending> {
        let verb = Verb::of(values.is_some(), outs.is_some());
        self.start(verb, keys, values.map(Given::Borrowed), outs.map(Given::Borrowed), will_wait)
    }

    /// The same for arrays of the engine, of which a key may have several.
    #[doc(hidden)]
    pub fn exchange_arrays(
        self,
        keys: &Arc<KeyList>,
        values: Option<&[&NDArray]>,
        outs: Option<&[&NDArray]>,
        will_wait: bool,
    ) -> Result<Pending> {
        let verb = Verb::of(values.is_some(), outs.is_some());
        self.start(verb, keys, values.map(Given::Arrays), outs.map(Given::Arrays), will_wait)
    }

    pub(super) fn broadcast(
        self,
        keys: Vec<Key>,
        values: Vec<&NDArray>,
        outs: Vec<&NDArray>,
    ) -> Result<Delivery> {
        let from_here = self.weight(if self.worker.rank() == 0 { 1.0 } else { 0.0 });
        from_here.exact().on_arrays(Verb::Broadcast, keys, Some(&values), Some(&outs), true)?.wait()
    }

    fn on_arrays(
        self,
        verb: Verb,
        keys: Vec<Key>,
        values: Option<&[&NDArray]>,
        outs: Option<&[&NDArray]>,
        will_wait: bool,
    ) -> Result<Pending> {
        if verb != Verb::Pull {
            self.worker.check_is_member()?;
        }
        self.start(
            verb,
            &self.worker.look_up(keys)?,
            values.map(Given::Arrays),
            outs.map(Given::Arrays),
            will_wait,
        )
    }

    /// With `will_wait`, it also refuses a call whose wait could never end.
    fn start(
        self,
        verb: Verb,
        list: &Arc<KeyList>,
        values: Option<Given<'_>>,
        outs: Option<Given<'_>>,
        will_wait: bool,
    ) -> Result<Pending> {
        let (worker, keys, pushes) = (self.worker, list.keys(), verb != Verb::Pull);
        if self.is_exact && pushes && !worker.takes_part(keys)? {
            return self.start(Verb::Pull, list, None, outs, will_wait);
        }
        let mut catalog = self.admit(keys, pushes, verb == Verb::Push)?;
        if pushes && !self.is_exact {
            catalog.check_has_resumed()?;
        }
        let values = values.map(|values| values.check(&catalog, list)).transpose()?;
        let outs = outs.map(|outs| outs.check(&catalog, list)).transpose()?;
        if let Some(series) = self.series(&catalog).filter(|_| pushes) {
            if let Some(key) = keys.first().filter(|_| outs.is_some()) {
                invalid!(
                    "key {key} changes only at the commit of this step, so pushpull has no result yet; push it, and \
                     pull it after step.commit(). To add up figures, use allreduce"
                );
            }
            drop(catalog);
            let values = values.filter(|_| self.weight != 0.0);
            values.map_or(Ok(()), |values| self.push_in_step(&series, list, values))?;
            return Ok(Pending::done(worker));
        }
        let runs = catalog.runs(list, pushes, self.is_exact);
        let mut updates = self.check(&catalog, verb, list, &runs, will_wait)?.into_iter();
        values.iter().flat_map(Operands::arrays).try_for_each(NDArray::check_readable)?;

        // Nothing fails from here on, so a refused call has changed nothing.
        let priorities = self.priorities_by_place(list);
        let part = |places: Range<usize>| {
            let (members, pull) = (&list.members[places.clone()], outs.is_some());
            let first = catalog.at(members[0].index);
            let (encoder, pull_codec) =
                if self.is_exact { (None, None) } else { catalog.codecs(first) };
            let priority = priorities
                .get(places.clone())
                .and_then(|each| each.iter().copied().max())
                .unwrap_or(self.priority);
            let item = Item {
                key: first.id,
                keys: members.len() as u32,
                priority,
                push: None,
                pull,
                pull_codec,
            };
            let push = updates.next().map(|update| {
                self.take_turn(&mut catalog, members.iter().map(|member| member.index), update)
            });
            Part { item: Item { push, ..item }, places, encoder }
        };
        let parts = Vec::from_iter(runs.into_iter().map(part));
        let claim = worker.backlog.claim(list.members.len(), list.bytes);
        let (caller, pending, guard) =
            self.handles(&catalog, keys, claim, outs.is_some(), verb == Verb::Push);
        self.send(&catalog, list, parts, values.filter(|_| self.weight != 0.0), caller.clone());
        match outs {
            // Queued second, as an array may be both a gradient and an output.
            Some(Operands::Arrays(outputs)) => self.receive(caller, outputs, guard),
            Some(Operands::Borrowed(arrays, list)) => {
                caller.attach(Ok(Outputs::borrowed(arrays, list)))
            }
            None => {}
        }
        Ok(pending)
    }

    /// Hands the call to the driver: at once if it waits for nothing, and otherwise through the engine.
    fn send(
        self,
        catalog: &Catalog,
        list: &KeyList,
        parts: Vec<Part>,
        values: Option<Operands>,
        caller: Caller,
    ) {
        let (worker, inputs) = (self.worker, || values.iter().flat_map(Operands::arrays));
        // The caller of a borrowed array can spare the time to pack small keys, but not to compress.
        let is_encoded = values.is_some() && parts.iter().any(|part| part.encoder.is_some());
        let op =
            (inputs().next().is_some() || is_encoded || !worker.is_engine_clear()).then(|| {
                let turns = list.members.iter().map(|member| &catalog.at(member.index).turn);
                let op = Op::new("send")
                    .in_turn(turns)
                    .reads(inputs().map(NDArray::var))
                    .priority(self.priority);
                let is_copied = is_encoded
                    || parts.len() < list.members.len()
                    || inputs().count() > list.members.len();
                match inputs().all(|value| value.context().is_host()) {
                    true => op.touches(if is_copied { list.bytes } else { 0 }),
                    false => op.property(Property::CopyFromDevice),
                }
            });
        let gradients = values.map(|values| Gradients::new(values, worker.sums_on_device));
        let prepare = move || {
            Call::Exchange(
                parts.into_iter().map(|part| part.into_item(gradients.as_ref())).collect(),
            )
        };
        match op {
            Some(op) => worker.submit(op, caller, prepare),
            None => {
                worker.driver.threads.add_current();
                worker.driver.calls.send(prepare(), caller);
            }
        }
    }

    /// Empty if all keys have the same priority.
    pub(super) fn priorities_by_place(self, list: &KeyList) -> Vec<i32> {
        let Some(priorities) = self.priorities else { return Vec::new() };
        let mut by_place = vec![i32::MIN; list.members.len()];
        for (&place, &priority) in list.places.iter().zip(priorities) {
            by_place[place] = by_place[place].max(priority);
        }
        by_place
    }

    /// That of the key at this position in the call.
    pub(super) fn priority_at(self, position: usize) -> i32 {
        self.priorities.map_or(self.priority, |priorities| priorities[position])
    }

    /// The largest of any key.
    pub(super) fn highest_priority(self) -> i32 {
        self.priority
    }

    /// Checks the caller and the weight, holds a plain push back while the backlog is full, and
    /// locks the catalog.
    pub(super) fn admit(
        self,
        keys: &[Key],
        writes: bool,
        is_plain_push: bool,
    ) -> Result<MutexGuard<'w, Catalog>> {
        if writes {
            self.worker.check_is_member()?;
        }
        if self.weight != 0.0 && !(self.weight > 0.0 && (self.weight as f32).is_normal()) {
            invalid!("the weight of a push must be 0 or a positive f32, not {:?}", self.weight);
        }
        if let Some(priorities) =
            self.priorities.filter(|priorities| priorities.len() != keys.len())
        {
            invalid!(
                "got {} keys and {} priorities; give one for each key, or one for all",
                keys.len(),
                priorities.len()
            );
        }
        if is_plain_push && self.worker.backlog.is_full() {
            let _name = CallName::set("push");
            // Only behind these keys' own earlier pushes: other keys may be what peers wait for.
            self.worker.wait_for(keys, Call::Drain)?.output()?;
        }
        self.worker.catalog_with(keys)
    }

    pub(super) fn check_weight_suits(self, spec: &KeySpec) -> Result<()> {
        let dtype = spec.layout.dtype();
        if !dtype.is_float() && ![0.0, 1.0].contains(&self.weight) {
            invalid!("key {} holds {dtype}, so its pushes cannot be weighted", spec.key);
        }
        Ok(())
    }

    /// Counts a push of the keys at these `indices` of the catalog, which are one key or a run. The
    /// gradient is filled in later, once it is ready.
    pub(super) fn take_turn(
        self,
        catalog: &mut Catalog,
        indices: impl Iterator<Item = usize> + Clone,
        update: Update,
    ) -> Contribution {
        let (weight, first) = (
            if self.weight == 0.0 { 1.0 } else { self.weight },
            indices.clone().next().unwrap_or(0),
        );
        let position = self.is_exact.then(|| catalog.position_of_collective()).flatten();
        let group = indices.filter_map(|index| catalog.count_push(index, &update)).last();
        let step = catalog.at(first).pushes;
        Contribution { gradient: Ok(None), codec: None, weight, step, position, group, update }
    }

    /// The two ends of a call that has taken its turns, and what a wait for it must check.
    pub(super) fn handles(
        self,
        catalog: &Catalog,
        keys: &[Key],
        claim: Claim,
        has_outputs: bool,
        is_plain_push: bool,
    ) -> (Caller, Pending, Option<WaitGuard>) {
        let rounds = catalog.open_rounds(keys).collect();
        let guard = guard_against_partial_groups(&self.worker.catalog, rounds);
        let (resolver, pending) = Pending::new(self.worker, guard.clone());
        let resolver = if is_plain_push { resolver.unattended() } else { resolver };
        (Caller::new(resolver, has_outputs, Some(claim)), pending, guard)
    }

    /// Queues the operation that holds the outputs until the call has written them.
    pub(super) fn receive(
        self,
        caller: Caller,
        outputs: Vec<Few<NDArray>>,
        guard: Option<WaitGuard>,
    ) {
        let outs = || outputs.iter().flatten();
        outs().for_each(NDArray::declare_written);
        let op = Op::new("receive").writes(outs().map(NDArray::var)).priority(self.priority);
        let guarded: Vec<_> = outs()
            .filter_map(|out| guard.clone().map(|guard| (out.var().clone(), guard)))
            .collect();
        Engine::global().push_async(op.touches(0).essential(), move |ticket| {
            caller.attach(Outputs::take(ticket.start(), &outputs))
        });
        guarded.into_iter().for_each(|(var, guard)| var.guard_waits(guard));
    }

    /// Returns the update of each run, or none for a pull.
    fn check(
        self,
        catalog: &Catalog,
        verb: Verb,
        list: &KeyList,
        runs: &[Range<usize>],
        will_wait: bool,
    ) -> Result<Vec<Update>> {
        let firsts = || runs.iter().map(|run| catalog.at(list.members[run.start].index));
        if verb != Verb::Pull || will_wait {
            catalog.check_not_held(list.keys())?;
        }
        if verb != Verb::Pull {
            firsts().try_for_each(|entry| self.check_weight_suits(&entry.spec))?;
        }
        let updates = match verb {
            Verb::Pull => Vec::new(),
            Verb::Broadcast => vec![Update::Broadcast; runs.len()],
            Verb::Push | Verb::PushPull => catalog.updates(firsts())?,
        };
        if will_wait && updates.iter().any(|update| update.norm_clipping().is_some()) {
            catalog.check_completes_groups(list.keys())?;
        }
        Ok(updates)
    }
}

/// Refuses a wait for as long as one of these rounds of `clip_norm` groups is pushed only in part.
fn guard_against_partial_groups(
    catalog: &Arc<Mutex<Catalog>>,
    rounds: BTreeSet<u64>,
) -> Option<WaitGuard> {
    let catalog = (!rounds.is_empty()).then(|| Arc::downgrade(catalog))?;
    Some(WaitGuard(Arc::new(move || {
        let Some(catalog) = catalog.upgrade() else { return Ok(()) };
        rounds.iter().try_for_each(|&id| catalog.lock().check_round_is_whole(id))
    })))
}

impl Part {
    /// Runs once the values are ready. Without any, a push abstains.
    fn into_item(mut self, gradients: Option<&Gradients>) -> Item {
        let Some((push, gradients)) = self.item.push.as_mut().zip(gradients) else {
            return self.item;
        };
        push.gradient = gradients.of_run(self.places).and_then(|exact| {
            // An optimizer skips a round that has overflowed, and says so. A plain sum would keep the
            // infinity, so its push goes uncompressed instead.
            let must_fit = !matches!(push.update, Update::Optimizer(_));
            let coded =
                self.encoder.as_ref().map(|encoder| encoder.encode(&exact, push.weight, must_fit));
            let coded = coded.transpose()?.flatten();
            push.codec = coded.as_ref().and(self.encoder).map(|encoder| encoder.codec);
            Ok(Some(coded.unwrap_or(exact)))
        });
        self.item
    }
}
