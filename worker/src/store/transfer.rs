//! Pushes and pulls: checked, and then queued on the engine behind the work on their arrays.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use gradmill_common::engine::{Engine, Op, Property, WaitGuard};
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::ndarray::NDArray;
use gradmill_common::protocol::data::Update;
use gradmill_common::{Result, invalid};
use parking_lot::{Mutex, MutexGuard};

use super::arguments::{check_layout, pair};
use super::backlog::Claim;
use super::catalog::{Catalog, Entry};
use super::compression::Encoder;
use super::{Arrays, Caller, Few, Keys, Pending, Worker, gradient};
use crate::CallName;
use crate::client::{Call, Contribution, Delivery, Item};

/// A push or pull with options: `kv.transfer().priority(1).push("w", &gradient)`.
///
/// Its verbs are those of [`Worker`].
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Transfer<'w> {
    pub(super) worker: &'w Worker,
    pub(super) priority: i32,
    pub(super) weight: f64,
    is_exact: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Push,
    Pull,
    PushPull,
    Broadcast,
}

/// One key's part in a call.
struct Part {
    item: Item,
    values: Few<NDArray>,
    outs: Few<NDArray>,
    encoder: Option<Encoder>,
}

impl<'w> Transfer<'w> {
    pub(super) fn new(worker: &'w Worker) -> Self {
        Self { worker, priority: 0, weight: 1.0, is_exact: false }
    }

    /// Larger goes first: in the engine, on the wire and on the servers. It never reorders the
    /// calls on one key. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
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

    /// See [`Worker::push`].
    pub fn push<'a>(self, keys: impl Keys, values: impl Arrays<'a>) -> Result<()> {
        self.start(Verb::Push, &keys.into_keys(), Some(&values.into_arrays()), None, false)
            .map(drop)
    }

    /// See [`Worker::abstain`].
    pub fn abstain(self, keys: impl Keys) -> Result<()> {
        self.start(Verb::Push, &keys.into_keys(), None, None, false).map(drop)
    }

    /// See [`Worker::pull`].
    pub fn pull<'a>(self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<Delivery> {
        self.start(Verb::Pull, &keys.into_keys(), None, Some(&outs.into_arrays()), true)?.wait()
    }

    /// See [`Worker::pull_async`].
    pub fn pull_async<'a>(self, keys: impl Keys, outs: impl Arrays<'a>) -> Result<Pending> {
        self.start(Verb::Pull, &keys.into_keys(), None, Some(&outs.into_arrays()), false)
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
    pub(crate) fn pushpull_to_wait_for<'a>(
        self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        let (values, outs) = (values.into_arrays(), outs.into_arrays());
        self.start(Verb::PushPull, &keys.into_keys(), Some(&values), Some(&outs), true)
    }

    /// See [`Worker::pushpull_async`].
    pub fn pushpull_async<'a>(
        self,
        keys: impl Keys,
        values: impl Arrays<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        let (values, outs) = (values.into_arrays(), outs.into_arrays());
        self.start(Verb::PushPull, &keys.into_keys(), Some(&values), Some(&outs), false)
    }

    pub(super) fn broadcast(
        self,
        keys: Vec<Key>,
        values: Vec<&NDArray>,
        outs: Vec<&NDArray>,
    ) -> Result<Delivery> {
        let from_here = self.weight(if self.worker.rank() == 0 { 1.0 } else { 0.0 });
        from_here.exact().start(Verb::Broadcast, &keys, Some(&values), Some(&outs), true)?.wait()
    }

    /// With `will_wait`, it also refuses a call whose wait could never end.
    fn start(
        self,
        verb: Verb,
        keys: &[Key],
        values: Option<&[&NDArray]>,
        outs: Option<&[&NDArray]>,
        will_wait: bool,
    ) -> Result<Pending> {
        let worker = self.worker;
        if self.is_exact && verb != Verb::Pull && !worker.takes_part(keys)? {
            return self.start(Verb::Pull, keys, None, outs, will_wait);
        }
        let mut catalog = self.admit(keys, verb != Verb::Pull, verb == Verb::Push)?;
        if verb != Verb::Pull && !self.is_exact {
            catalog.check_has_resumed()?;
        }
        let (entries, mut parts) = gather(&catalog, keys, values, outs)?;
        let updates = self.check(&catalog, verb, keys, &entries, will_wait)?;
        for (part, entry) in parts.iter_mut().zip(&entries).filter(|_| !self.is_exact) {
            (part.encoder, part.item.pull_codec) = catalog.codecs(entry);
        }
        let inputs = || parts.iter().flat_map(|part| &part.values);
        inputs().try_for_each(NDArray::check_readable)?;

        // Nothing fails from here on, so a refused call has changed nothing.
        let is_read = |part: &&Part| part.values.len() > 1 || part.encoder.is_some();
        let read = parts.iter().filter(is_read).flat_map(|part| &part.values);
        let op = Op::new("send")
            .in_turn(entries.iter().map(|entry| &entry.turn))
            .reads(inputs().map(NDArray::var))
            .priority(self.priority);
        let op = match inputs().all(|value| value.context().is_host()) {
            true => op.touches(read.map(|value| value.layout().bytes()).sum()),
            false => op.property(Property::CopyFromDevice),
        };
        let claim = worker.backlog.claim(entries.iter().map(|entry| entry.spec.layout.bytes()));
        let specs: Vec<_> = entries.iter().map(|entry| entry.spec.clone()).collect();
        for ((part, spec), update) in parts.iter_mut().zip(specs).zip(updates) {
            part.values.retain(|_| self.weight != 0.0);
            part.item.push = Some(self.take_turn(&mut catalog, &spec.key, update));
        }

        let (caller, pending, guard) =
            self.handles(&catalog, keys, claim, outs.is_some(), verb == Verb::Push);
        let outputs =
            outs.map(|_| parts.iter_mut().map(|part| std::mem::take(&mut part.outs)).collect());
        let sums_on_device = worker.sums_on_device;
        worker.submit(op, caller.clone(), move || Call::Exchange {
            items: parts.into_iter().map(|part| part.into_item(sums_on_device)).collect(),
            priority: self.priority,
        });
        // Queued second, as an array may be both a gradient and an output.
        if let Some(outputs) = outputs {
            self.receive(caller, outputs, guard);
        }
        Ok(pending)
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

    /// Counts a push of `key`. Its gradient is filled in later, on the engine.
    pub(super) fn take_turn(
        self,
        catalog: &mut Catalog,
        key: &Key,
        update: Update,
    ) -> Contribution {
        let weight = if self.weight == 0.0 { 1.0 } else { self.weight };
        let position = self.is_exact.then(|| catalog.position_of_collective(key)).flatten();
        let group = catalog.count_push(key, &update);
        let step = catalog.entry(key).map_or(0, |entry| entry.pushes);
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
            caller.attach(ticket.start(), &outputs)
        });
        guarded.into_iter().for_each(|(var, guard)| var.guard_waits(guard));
    }

    /// Returns the update of each entry, or none for a pull.
    fn check(
        self,
        catalog: &Catalog,
        verb: Verb,
        keys: &[Key],
        entries: &[&Entry],
        will_wait: bool,
    ) -> Result<Vec<Update>> {
        if verb != Verb::Pull || will_wait {
            catalog.check_not_held(keys)?;
        }
        if verb != Verb::Pull {
            entries.iter().try_for_each(|entry| self.check_weight_suits(&entry.spec))?;
        }
        match verb {
            Verb::Pull => Ok(Vec::new()),
            Verb::Broadcast => Ok(vec![Update::Broadcast; entries.len()]),
            Verb::PushPull if will_wait => {
                catalog.check_completes_groups(keys).and_then(|()| catalog.updates(entries))
            }
            Verb::Push | Verb::PushPull => catalog.updates(entries),
        }
    }
}

/// The distinct keys of a call, each with its arrays, which are checked against it.
fn gather<'t>(
    catalog: &'t Catalog,
    keys: &[Key],
    values: Option<&[&NDArray]>,
    outs: Option<&[&NDArray]>,
) -> Result<(Vec<&'t Entry>, Vec<Part>)> {
    let (mut entries, mut parts) = (Vec::with_capacity(keys.len()), Vec::with_capacity(keys.len()));
    let mut positions = HashMap::with_capacity(keys.len());
    let mut position = |key| {
        let entry = catalog.entry(key)?;
        Ok(*positions.entry(entry.id).or_insert_with(|| {
            entries.push(entry);
            let item = Item { key: entry.id, push: None, pull: outs.is_some(), pull_codec: None };
            parts.push(Part { item, values: Few::new(), outs: Few::new(), encoder: None });
            parts.len() - 1
        }))
    };
    let positions: Vec<_> = keys.iter().map(&mut position).collect::<Result<_>>()?;

    let mut attach = |arrays: Option<&[&NDArray]>, list: fn(&mut Part) -> &mut Few<NDArray>| {
        let Some(arrays) = arrays else { return Ok(()) };
        for ((key, array), &position) in pair(keys, arrays)?.zip(positions.iter().cycle()) {
            if entries[position].spec.table.is_some() {
                invalid!("key {key} is a table; use pull_rows, push_rows and set_rows");
            }
            check_layout(key, &entries[position].spec.layout, array)?;
            list(&mut parts[position]).push(array.clone());
        }
        Ok(())
    };
    attach(values, |part| &mut part.values)?;
    attach(outs, |part| &mut part.outs)?;
    Ok((entries, parts))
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
    /// Runs on the engine, once the values are ready.
    fn into_item(mut self, sums_on_device: bool) -> Item {
        if let Some(push) = &mut self.item.push {
            push.gradient = gradient::of(&self.values, sums_on_device);
            if let (Ok(Some(exact)), Some(encoder)) = (&push.gradient, self.encoder) {
                (push.gradient, push.codec) =
                    (encoder.encode(exact, push.weight).map(Some), Some(encoder.codec));
            }
        }
        self.item
    }
}
