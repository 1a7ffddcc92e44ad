//! Pushes and pulls. Each call is checked, and then queued on the engine behind the work on its
//! arrays.

mod in_step;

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
use super::encoder::Encoder;
use super::operands::{Gradients, Operands, UncheckedOperands};
use super::outputs::Outputs;
use super::{Arrays, Caller, InlineVec, Keys, Missing, Pending, Series, Worker};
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
    /// One priority for each key. If set, `priority` is the largest of them.
    priorities: Option<&'w [i32]>,
    pub(super) weight: f64,
    pub(super) missing: Missing,
    /// See [`collective`](Self::collective).
    is_collective: bool,
    /// The series that takes the pushes. By default they go to the store's open step, or else to
    /// rounds.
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
    fn from_operands(has_values: bool, has_outs: bool) -> Self {
        match (has_values, has_outs) {
            (false, true) => Self::Pull,
            (true, true) => Self::PushPull,
            (_, false) => Self::Push,
        }
    }
}

/// The request for one key or one run of small keys, before its gradient is ready.
struct PendingItem {
    item: Item,
    /// The places of its keys, among the members of the call's list.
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
            is_collective: false,
            series: None,
        }
    }

    /// Sets the priority. Larger goes first, both in the engine and on the wire in either
    /// direction, but the calls on one key are never reordered. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, priorities: None, ..self }
    }

    /// Sets a [`priority`](Self::priority) for each key of the call. Small keys that share a bucket
    /// travel together, at the largest of their priorities.
    pub fn priorities(self, priorities: &'w [i32]) -> Self {
        Self {
            priorities: Some(priorities),
            priority: priorities.iter().copied().max().unwrap_or(0),
            ..self
        }
    }

    /// Sets the factor of these gradients in their rounds, such as the size of the batch. A key
    /// with `Reduce::Mean` divides by the sum of the weights. A weight of 0 abstains, and the
    /// default is 1.
    pub fn weight(self, weight: f64) -> Self {
        Self { weight, ..self }
    }

    /// Makes the call a collective. It then ignores the keys' compression and, like a barrier, can
    /// complete without a worker that is being replaced.
    #[doc(hidden)]
    pub fn collective(self) -> Self {
        Self { is_collective: true, ..self }
    }

    /// Makes the pushes a part of the open step of `series`.
    #[doc(hidden)]
    pub fn in_series(self, series: &'w Arc<Series>) -> Self {
        Self { series: Some(series), ..self }
    }

    /// Returns the series that takes this transfer's pushes, or `None` if they go to rounds.
    pub(super) fn series(self) -> Option<Arc<Series>> {
        let open = self.worker.open_series.lock();
        self.series.or(open.as_ref()).filter(|_| !self.is_collective).cloned()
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
        self.start_pushpull(keys, values, outs)?.wait()
    }

    /// Starts a `pushpull` that the caller is about to wait for. Once this has succeeded, the push
    /// counts as this worker's turn in the round.
    #[doc(hidden)]
    pub fn start_pushpull<'a>(
        self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        let values = values.into_arrays();
        let outs = outs.into_arrays();
        self.on_arrays(Verb::PushPull, keys.into_keys(), Some(&values), Some(&outs), true)
    }

    /// See [`Worker::pushpull_async`].
    pub fn pushpull_async<'a>(
        self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        let values = values.into_arrays();
        let outs = outs.into_arrays();
        self.on_arrays(Verb::PushPull, keys.into_keys(), Some(&values), Some(&outs), false)
    }

    /// Pushes `values`, pulls into `outs`, or both. The keys must be distinct, and have one array
    /// each. The engine does not track these arrays, so the caller must leave them alone until the
    /// call is over.
    #[doc(hidden)]
    pub fn exchange_borrowed(
        self,
        keys: &Arc<KeyList>,
        values: Option<ForeignArrays>,
        outs: Option<ForeignArrays>,
        will_wait: bool,
    ) -> Result<Pending> {
        let verb = Verb::from_operands(values.is_some(), outs.is_some());
        self.start(
            verb,
            keys,
            values.map(UncheckedOperands::Borrowed),
            outs.map(UncheckedOperands::Borrowed),
            will_wait,
        )
    }

    /// Like `exchange_borrowed`, but for arrays of the engine. A key may have several of them.
    #[doc(hidden)]
    pub fn exchange_arrays(
        self,
        keys: &Arc<KeyList>,
        values: Option<&[&NDArray]>,
        outs: Option<&[&NDArray]>,
        will_wait: bool,
    ) -> Result<Pending> {
        let verb = Verb::from_operands(values.is_some(), outs.is_some());
        self.start(
            verb,
            keys,
            values.map(UncheckedOperands::Arrays),
            outs.map(UncheckedOperands::Arrays),
            will_wait,
        )
    }

    pub(super) fn broadcast(
        self,
        keys: Vec<Key>,
        values: Vec<&NDArray>,
        outs: Vec<&NDArray>,
    ) -> Result<Delivery> {
        let from_here = self.weight(if self.worker.rank() == 0 { 1.0 } else { 0.0 });
        from_here
            .collective()
            .on_arrays(Verb::Broadcast, keys, Some(&values), Some(&outs), true)?
            .wait()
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
            values.map(UncheckedOperands::Arrays),
            outs.map(UncheckedOperands::Arrays),
            will_wait,
        )
    }

    /// Checks a call and starts it. With `will_wait`, a call is also refused if the wait for it
    /// could never end.
    fn start(
        self,
        verb: Verb,
        list: &Arc<KeyList>,
        values: Option<UncheckedOperands<'_>>,
        outs: Option<UncheckedOperands<'_>>,
        will_wait: bool,
    ) -> Result<Pending> {
        let worker = self.worker;
        let keys = list.keys();
        let pushes = verb != Verb::Pull;
        if self.is_collective && pushes && !worker.takes_part(keys)? {
            return self.start(Verb::Pull, list, None, outs, will_wait);
        }
        let mut catalog = self.admit(keys, pushes, verb == Verb::Push)?;
        if pushes && !self.is_collective {
            catalog.check_has_resumed()?;
        }
        let values = values.map(|values| values.check(&catalog, list)).transpose()?;
        let outs = outs.map(|outs| outs.check(&catalog, list)).transpose()?;
        if pushes && let Some(series) = self.series() {
            if outs.is_some()
                && let Some(key) = keys.first()
            {
                invalid!(
                    "key {key} changes only at the commit of this step, so pushpull has no result yet; push it, and \
                     pull it after step.commit(). To add up figures, use allreduce"
                );
            }
            drop(catalog);
            if self.weight != 0.0
                && let Some(values) = values
            {
                self.push_in_step(&series, list, values)?;
            }
            return Ok(Pending::done(worker));
        }
        let runs = catalog.runs(list, pushes, self.is_collective);
        let mut updates = self.check(&catalog, verb, list, &runs, will_wait)?.into_iter();
        values.iter().flat_map(Operands::arrays).try_for_each(NDArray::check_readable)?;

        // Nothing fails from here on, so a refused call has changed nothing.
        let priorities = self.priorities_by_place(list);
        let pending_item = |places: Range<usize>| {
            let members = &list.members[places.clone()];
            let pull = outs.is_some();
            let first = catalog.at(members[0].index);
            let (encoder, pull_codec) =
                if self.is_collective { (None, None) } else { catalog.codecs(first) };
            let priority = priorities
                .get(places.clone())
                .and_then(|of_run| of_run.iter().copied().max())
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
            PendingItem { item: Item { push, ..item }, places, encoder }
        };
        let items = Vec::from_iter(runs.into_iter().map(pending_item));
        let claim = worker.backlog.claim(list.members.len(), list.bytes);
        let (caller, pending, guard) =
            self.handles(&catalog, keys, claim, outs.is_some(), verb == Verb::Push);
        self.send(&catalog, list, items, values.filter(|_| self.weight != 0.0), caller.clone());
        match outs {
            // The outputs are queued after the send, as an array may be both a gradient and an
            // output.
            Some(Operands::Arrays(outputs)) => self.receive(caller, outputs, guard),
            Some(Operands::Borrowed(arrays, list)) => {
                caller.attach(Ok(Outputs::borrowed(arrays, list)))
            }
            None => {}
        }
        Ok(pending)
    }

    /// Hands the call to the driver. That happens at once if the call has nothing to wait for, and
    /// otherwise through the engine.
    fn send(
        self,
        catalog: &Catalog,
        list: &KeyList,
        items: Vec<PendingItem>,
        values: Option<Operands>,
        caller: Caller,
    ) {
        let worker = self.worker;
        let inputs = || values.iter().flat_map(Operands::arrays);
        // Small borrowed arrays are packed on the caller's thread, but compression takes too long
        // for that, so it runs on the engine.
        let is_encoded = values.is_some() && items.iter().any(|item| item.encoder.is_some());
        let needs_engine = inputs().next().is_some() || is_encoded || !worker.is_engine_clear();
        let op = needs_engine.then(|| {
            let turns = list.members.iter().map(|member| &catalog.at(member.index).turn);
            let op = Op::new("send")
                .in_turn(turns)
                .reads(inputs().map(NDArray::var))
                .priority(self.priority);
            let is_copied = is_encoded
                || items.len() < list.members.len()
                || inputs().count() > list.members.len();
            if inputs().all(|value| value.context().is_host()) {
                op.touches(if is_copied { list.bytes } else { 0 })
            } else {
                op.property(Property::CopyFromDevice)
            }
        });
        let gradients = values.map(|values| Gradients::new(values, worker.sums_on_device));
        let prepare = move || {
            Call::Exchange(
                items.into_iter().map(|item| item.into_item(gradients.as_ref())).collect(),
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

    /// Returns the priority of each member of `list`, or an empty list if the call has one priority
    /// for all keys.
    pub(super) fn priorities_by_place(self, list: &KeyList) -> Vec<i32> {
        let Some(priorities) = self.priorities else { return Vec::new() };
        let mut by_place = vec![i32::MIN; list.members.len()];
        for (&place, &priority) in list.places.iter().zip(priorities) {
            by_place[place] = by_place[place].max(priority);
        }
        by_place
    }

    /// Returns the priority of the key at `position` in the call.
    pub(super) fn priority_at(self, position: usize) -> i32 {
        self.priorities.map_or(self.priority, |priorities| priorities[position])
    }

    /// Returns the largest priority of any key.
    pub(super) fn highest_priority(self) -> i32 {
        self.priority
    }

    /// Does what every transfer begins with: checks that this store may make the call and that the
    /// options are valid, holds a plain push back while the backlog is full, and locks the catalog.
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
            // Wait only for the earlier pushes of these keys. The push of another key may not
            // finish until other workers have had this one.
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

    /// Counts a push of the keys at these `indices` of the catalog, which are one key or a run, and
    /// returns its contribution. The gradient is filled in later, once it is ready.
    pub(super) fn take_turn(
        self,
        catalog: &mut Catalog,
        indices: impl Iterator<Item = usize> + Clone,
        update: Update,
    ) -> Contribution {
        let weight = if self.weight == 0.0 { 1.0 } else { self.weight };
        let first = indices.clone().next().unwrap_or(0);
        let position = self.is_collective.then(|| catalog.position_of_collective()).flatten();
        let group = indices.filter_map(|index| catalog.count_push(index, &update)).last();
        let step = catalog.at(first).pushes;
        Contribution { gradient: Ok(None), codec: None, weight, step, position, group, update }
    }

    /// Creates the handles of a call whose pushes have been counted: the driver's, the user's, and
    /// a guard that a wait for the call must check.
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
        outputs: Vec<InlineVec<NDArray>>,
        guard: Option<WaitGuard>,
    ) {
        let outs = || outputs.iter().flatten();
        for out in outs() {
            out.declare_written();
        }
        let op = Op::new("receive").writes(outs().map(NDArray::var)).priority(self.priority);
        let guarded: Vec<_> = outs()
            .filter_map(|out| guard.clone().map(|guard| (out.var().clone(), guard)))
            .collect();
        Engine::global().push_async(op.touches(0).essential(), move |ticket| {
            caller.attach(Outputs::take(ticket.start(), &outputs))
        });
        for (var, guard) in guarded {
            var.guard_waits(guard);
        }
    }

    /// Checks the call against the state of its keys. Returns the update of each run, or an empty
    /// list for a pull.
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

/// Returns a guard that refuses a wait for as long as one of these `rounds` of `clip_norm` groups
/// has been pushed only in part.
fn guard_against_partial_groups(
    catalog: &Arc<Mutex<Catalog>>,
    rounds: BTreeSet<u64>,
) -> Option<WaitGuard> {
    if rounds.is_empty() {
        return None;
    }
    let catalog = Arc::downgrade(catalog);
    Some(WaitGuard(Arc::new(move || {
        let Some(catalog) = catalog.upgrade() else { return Ok(()) };
        rounds.iter().try_for_each(|&id| catalog.lock().check_round_is_whole(id))
    })))
}

impl PendingItem {
    /// Fills in the gradient, and compresses it if the key has a codec. This runs once the values
    /// are ready. Without `gradients`, a push abstains.
    fn into_item(mut self, gradients: Option<&Gradients>) -> Item {
        let Some((push, gradients)) = self.item.push.as_mut().zip(gradients) else {
            return self.item;
        };
        push.gradient = gradients.of_run(self.places).and_then(|exact| {
            // If the codec overflows, an optimizer skips the round and reports that. A plain sum
            // would keep the infinity, so its push is sent uncompressed instead.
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
