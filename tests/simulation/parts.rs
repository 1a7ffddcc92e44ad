//! A script in which workers share the parts of steps, make gathers and save checkpoints. Newcomers
//! find their places from bookmarks and donors.
//!
//! Each part of each step adds a distinct power of four to every key, so one comparison shows that
//! every part has counted once.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill::{DType, Key, KeySpec, Layout, Mode, Reduce};
use gradmill_common::key::CLOCK_SUFFIX;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_proto::collective::{Reduction, Scalar};
use gradmill_proto::control::BarrierId;
use gradmill_proto::data::{BucketId, Form, KeyId};
use gradmill_proto::job::JobView;
use gradmill_proto::journal::{Empty, Gathered, Offer, ReplyKind, RequestKind, SETUP, Stage, Want};
use gradmill_proto::step::{Content, Contribution, Intent, KeyUpdate, Proposal, SeriesId, Wish};
use gradmill_proto::version::{self, Begin, Note};
use gradmill_worker::client::{Call, CallId, Item, JoinPoint, NewKey, StepCall, VersionCall};

use crate::blocking::ClientHandle;
use crate::disk::NOTES;
use crate::program::{MAX_ROUNDS, Plan, amount, tensor};
use crate::steps::sgd_update;

const PARTS: u32 = 4;

/// The number of keys, which is enough for them to lie on several shards.
pub const KEYS: usize = 3;

/// The script of a worker that runs parts of steps.
pub struct PartsScript {
    client: ClientHandle,
    plan: Arc<Plan>,
    job: JobView,
    /// The clock, and then the other keys.
    ids: Vec<KeyId>,
    step: u64,
    /// The index of the next gather in this step.
    index: u64,
    /// Whether the next gather is the first of a newcomer that has found no donor.
    starts_over: bool,
    /// The save that is being written: its two calls, its draft and its writers.
    saving: Option<([CallId; 2], u64, Vec<u32>)>,
}

impl PartsScript {
    pub async fn run(client: ClientHandle, plan: Arc<Plan>, job: JobView) {
        let keys = client.call(Call::Init((0..=KEYS).map(new_key).collect())).await.keys;
        let ids = keys.iter().map(|key| key.id).collect();
        let mut this =
            Self { client, plan, job, ids, step: 0, index: 0, starts_over: false, saving: None };
        this.allreduce(SETUP).await;
        this.index = 0;
        let mut has_just_arrived = this.job.is_for_newcomer();
        if has_just_arrived {
            this.take_place().await;
        } else if this.plan.policy != OnWorkerLoss::Fail {
            this.client.call(Call::EndSetup(None)).await;
        }
        loop {
            if !std::mem::take(&mut has_just_arrived) {
                this.leave_bookmark().await;
            }
            if this.step == MAX_ROUNDS {
                this.finish_saving().await;
                return this.client.close().await;
            }
            this.client.call(Call::Exchange(this.pulls())).await;
            this.check(this.step);
            this.run_parts().await;
            this.commit().await;
            this.allreduce(this.position()).await;
            if this.step % 2 == 1 {
                this.save().await;
            }
            this.step += 1;
            this.index = 0;
        }
    }

    fn position(&self) -> u64 {
        BarrierId::FIRST_LOOP + self.step + 1
    }

    async fn journal(&self, kind: RequestKind, payload: Bytes) -> (Option<ReplyKind>, Bytes) {
        let reply = self.client.call(Call::Journal(kind, payload)).await.journal;
        (reply.kind, reply.payload)
    }

    async fn gather(&mut self, offer: Offer, payload: Bytes) -> (Gathered, Bytes) {
        let starts_over = std::mem::take(&mut self.starts_over);
        let offer =
            Offer { index: self.index, lasts: offer.position == SETUP, starts_over, ..offer };
        match self.journal(RequestKind::Offer(offer), payload).await {
            (Some(ReplyKind::Gathered(gathered)), payload) => {
                self.index = gathered.index + 1;
                (gathered, payload)
            }
            other => panic!("{offer:?} has given {other:?}"),
        }
    }

    async fn allreduce(&mut self, position: u64) {
        let scalar = Scalar::F64.into();
        let reduction = Reduction::Sum.into();
        let offer = Offer { position, scalar, reduction, ..Offer::default() };
        let (gathered, sum) = self.gather(offer, tensor(amount(self.job.rank, self.step), 1)).await;
        let expected = gathered.entries.iter().map(|entry| amount(entry.rank, self.step)).sum();
        assert_eq!(sum, tensor(expected, 1));
        let is_whole = gathered.entries.len() == self.plan.rounds.len();
        assert!(is_whole || self.plan.policy == OnWorkerLoss::Continue, "{gathered:?}");
    }

    /// Starts a save as `save_async` does, but does not retry after a loss.
    async fn save(&mut self) {
        self.finish_saving().await;
        let (own, position) = (self.job.rank, self.position());
        let offer = |word| Offer { position, word, ..Offer::default() };
        let own_draft = self.job.workers[own as usize].incarnation ^ (self.step << 32 | self.index);
        let entries = self.gather(offer(own_draft), Bytes::new()).await.0.entries;
        let (leader, draft) = (entries[0].rank, entries[0].word);
        let writers = Vec::from_iter(entries.iter().map(|entry| entry.rank));
        let is_captured = own == leader && self.capture(draft, &writers).await.is_some();
        let entries = self.gather(offer(is_captured.into()), Bytes::new()).await.0.entries;
        if entries.iter().any(|entry| entry.word == 1) {
            let notes = (0..NOTES).map(|index| Note { index, total: NOTES, ..Note::default() });
            let notes = Call::Version(VersionCall::Notes { draft, notes: notes.collect() });
            let commit = Call::Version(VersionCall::Commit { draft, name: String::new() });
            self.saving =
                Some(([notes, commit].map(|call| self.client.submit(call)), draft, writers));
        } else if own == leader {
            self.tell(0..1, draft, version::RequestKind::Abandon(version::Empty {})).await;
        }
    }

    async fn capture(&self, draft: u64, writers: &[u32]) -> Option<Bytes> {
        let begin = Begin { writers: writers.to_vec(), ..Begin::default() };
        let plan = self.tell(0..1, draft, version::RequestKind::Begin(begin)).await?;
        self.tell(0..self.job.shards.len() as u32, draft, version::RequestKind::Capture(plan)).await
    }

    async fn tell(
        &self,
        shards: Range<u32>,
        draft: u64,
        kind: version::RequestKind,
    ) -> Option<Bytes> {
        let call = Call::Version(VersionCall::Tell { shards, draft, kind });
        Some(
            self.client.try_call(call).await?.version.map(|output| output.plan).unwrap_or_default(),
        )
    }

    async fn finish_saving(&mut self) {
        let Some(([notes, commit], draft, writers)) = self.saving.take() else { return };
        self.client.outcome(notes).await;
        let is_saved = self.client.outcome(commit).await.is_some();
        assert!(!is_saved || self.plan.disk.lock().is_whole(draft, &writers), "a save lacks parts");
    }

    /// Stores this worker's place for its replacement, and sends it to the newcomers that have
    /// asked.
    async fn leave_bookmark(&self) {
        let bookmark = Bytes::from(vec![self.step as u8, self.index as u8]);
        if self.plan.policy == OnWorkerLoss::Wait {
            self.journal(RequestKind::SetBookmark(Empty {}), bookmark.clone()).await;
        }
        for want in self.client.take_wants() {
            self.journal(RequestKind::Post(want), bookmark.clone()).await;
        }
    }

    /// Finds the step at which a newcomer starts, from its predecessor's bookmark or a donor's
    /// letter. If no donor answers, the step comes from the clock.
    async fn take_place(&mut self) {
        let waits = self.plan.policy == OnWorkerLoss::Wait;
        let own = self.job.rank;
        let mut bookmark = Bytes::new();
        if waits {
            bookmark = self.journal(RequestKind::GetBookmark(Empty {}), Bytes::new()).await.1;
        }
        for rank in (0..self.job.max_workers()).filter(|&rank| rank != own && !waits) {
            let incarnation = self.job.workers[own as usize].incarnation;
            let want = Want { rank, incarnation, stage: Stage::Join.into(), number: 0 };
            if bookmark.is_empty() {
                bookmark = self.journal(RequestKind::Ask(want), Bytes::new()).await.1;
            }
        }
        let mut position = BarrierId::FIRST_LOOP;
        if let [step, index] = bookmark[..] {
            self.step = step.into();
            self.index = index.into();
            position = self.position();
        }
        let clock = self.ids[0];
        self.client.call(self.in_step(StepCall::Find)).await;
        let turns = BTreeMap::from_iter((self.step > 0).then_some((clock, self.step)));
        let repeated = Vec::from_iter(waits.then_some(clock));
        self.client
            .call(Call::Arrive(JoinPoint { position, turns, repeated, is_unnumbered: false }))
            .await;
        if bookmark.is_empty() && !waits {
            self.starts_over = true;
            let survey = Call::Resume { named: Vec::new(), others: self.ids.clone() };
            let resumed = self.client.call(survey).await.resumed;
            self.step =
                resumed.iter().find(|each| each.key == clock).map_or(0, |clock| clock.turns);
        }
    }

    /// Deals and runs parts until the shards have all of them from one attempt. In each gather, a
    /// worker's word has a bit for each of its parts, and above those bits the attempt in which the
    /// shards have received them.
    async fn run_parts(&mut self) {
        let (mut own, mut attempt) = (Vec::new(), None::<u64>);
        loop {
            let held = own.iter().map(|part| 1_u64 << part).sum::<u64>();
            let word = held | attempt.map_or(0, |attempt| (attempt % (1 << 48) + 1) << PARTS);
            let offer = Offer { position: self.position(), word, ..Offer::default() };
            let entries = self.gather(offer, Bytes::new()).await.0.entries;
            let is_missing = |part: &u32| entries.iter().all(|entry| entry.word >> part & 1 == 0);
            let missing = Vec::from_iter((0..PARTS).filter(is_missing));
            let attempts = || entries.iter().map(|entry| entry.word >> PARTS).filter(|&at| at > 0);
            if missing.is_empty() && attempts().min() == attempts().max() {
                return;
            }
            let parts = |own: &Vec<u32>, waits| StepCall::Parts {
                total: PARTS,
                finished: own.clone(),
                waits,
            };
            self.client.submit(self.in_step(parts(&own, false)));
            for (&part, entry) in missing.iter().zip(entries.iter().cycle()) {
                if entry.rank == self.job.rank {
                    self.client
                        .submit(self.in_step(StepCall::Contribute(self.contributions(part))));
                    own.push(part);
                }
            }
            attempt = self.client.call(self.in_step(parts(&own, true))).await.step.attempt;
        }
    }

    async fn commit(&self) {
        let keys = self.ids[1]..self.ids[KEYS] + 1;
        let proposal = Proposal {
            wish: Wish::Commit,
            updates: vec![KeyUpdate { keys, update: sgd_update(), scale: 1.0, group: 0 }],
            next_number: self.step + 1,
            keeps_sums: false,
            mark: 0,
        };
        let intent = Intent {
            proposal: Arc::new(proposal),
            since: 0,
            has_withheld: false,
            digest: 0,
            quorum: None,
        };
        let end = self.in_step(StepCall::End { intent, pulls: self.pulls() });
        let decision = self.client.call(end).await.step.decision;
        let is_applied = decision.is_none_or(|decision| decision.applies());
        assert!(is_applied, "step {} has lost parts", self.step);
        self.check(self.step + 1);
    }

    /// Checks that the values that have just been pulled are the result of this many steps.
    fn check(&self, steps: u64) {
        let (values, rank) = (self.client.take_values(), self.job.rank);
        assert_eq!(values, [value_after(steps); KEYS], "worker {rank} after {steps} steps");
    }

    fn in_step(&self, call: StepCall) -> Call {
        Call::Step { series: SeriesId { clock: self.ids[0], owner: None }, turn: self.step, call }
    }

    fn pulls(&self) -> Vec<Item> {
        pulls_of(&self.ids[1..])
    }

    fn contributions(&self, part: u32) -> Vec<Contribution> {
        let magnitude = amount(part, self.step);
        let contribution = |&key| Contribution {
            sequence: 0,
            bucket: BucketId::of_key(key),
            keys: 1,
            priority: 0,
            part: Some(part),
            content: Content::Gradient {
                form: Form::Dense,
                weight: 1.0,
                mass: 1.0,
                magnitude,
                is_repeat: false,
            },
            payload: tensor(-magnitude, 1),
        };
        self.ids[1..].iter().map(contribution).collect()
    }
}

/// Returns what every key holds after this many steps.
pub fn value_after(steps: u64) -> f64 {
    (0..steps).flat_map(|step| (0..PARTS).map(move |part| amount(part, step))).sum()
}

pub fn pulls_of(keys: &[KeyId]) -> Vec<Item> {
    let item = |&key| Item { key, keys: 1, priority: 0, push: None, pull: true, pull_codec: None };
    keys.iter().map(item).collect()
}

fn new_key(key: usize) -> NewKey {
    let name = if key == 0 { Key::from(CLOCK_SUFFIX) } else { key.into() };
    let spec =
        KeySpec::new(name, Layout::new(&[1], DType::F64).unwrap(), None, Mode::Sync, Reduce::Sum);
    NewKey { spec: Arc::new(spec), value: tensor(0.0, 1), state_slots: 0 }
}
