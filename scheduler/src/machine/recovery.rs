//! Rebuilds a running job, after the scheduler has restarted, from what the nodes remember.
//!
//! The job goes on only if every server in the newest shard map has reported. A server that has not
//! reported may know of a still newer map, under which it has committed rounds that no other server
//! has.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use gradmill_common::error::Failure;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::node::{NodeId, Role};
use gradmill_proto::control::{
    BarrierId, ClosingState, Hello, KeyRecord, ToNode, ToScheduler, View, Wait,
};
use gradmill_proto::data::KeyId;
use gradmill_proto::job::{JobView, Presence};

use super::{FOREIGN_JOB, Scheduler, Stage};
use crate::roster::{Link, Member, Roster};
use crate::shards::Shards;

/// What a restarted scheduler has collected from the nodes so far.
#[derive(Debug)]
pub(super) struct Recovery {
    since: Instant,
    /// The job with the highest epoch that any node has reported.
    newest: JobView,
    /// The nodes that have said hello, by incarnation. Newcomers wait here too.
    reports: BTreeMap<u64, Report>,
    /// The key records that the nodes have sent, merged.
    records: BTreeMap<KeyId, KeyRecord>,
}

/// What one process has told the restarted scheduler.
#[derive(Debug)]
struct Report {
    link: Option<Link>,
    hello: Hello,
    /// The keys whose records the process has sent. Its `hello` says how many to expect.
    recalled: BTreeSet<KeyId>,
}

impl Recovery {
    /// Returns the members of the newest job that have not reported, or have not yet sent all of
    /// their key records.
    fn missing(&self) -> impl Iterator<Item = NodeId> {
        let is_complete = |Report { hello, recalled, .. }: &Report| {
            hello
                .recovery_report
                .as_ref()
                .is_none_or(|recovery_report| recalled.len() >= recovery_report.keys)
        };
        let awaited = self.newest.holders().filter(move |(_, holder)| {
            holder.presence == Presence::Present
                && !self.reports.get(&holder.incarnation).is_some_and(is_complete)
        });
        awaited.map(|(node, _)| node)
    }

    pub(super) fn wait(&self, now: Instant) -> Wait {
        let waiting = vec![NodeId::SCHEDULER];
        let awaited = self.missing().collect();
        Wait { waiting, awaited, what: "its recovery".into(), duration: now - self.since }
    }

    pub(super) fn disconnect(&mut self, link: Link) {
        for report in self.reports.values_mut() {
            if report.link == Some(link) {
                report.link = None;
            }
        }
    }

    /// Returns whether `link` belongs to a node that has reported, and if so, stores any key
    /// records in `message`.
    pub(super) fn hear(&mut self, link: Link, message: &ToScheduler) -> bool {
        let Some(report) = self.reports.values_mut().find(|report| report.link == Some(link))
        else {
            return false;
        };
        if let ToScheduler::Recall(records) = message {
            report.recalled.extend(records.iter().map(|record| record.id));
            for record in records {
                record.clone().merge_into(&mut self.records);
            }
        }
        true
    }
}

impl Scheduler {
    /// Handles a node of a running job that has reached a scheduler which is still waiting for a
    /// new job to form.
    ///
    /// A server may have outlived its job. So unless the job has a name, a server's report is held
    /// back until a worker's report shows that the job still runs.
    pub(super) fn hear_of_earlier_job(&mut self, now: Instant, link: Link, hello: Hello) {
        if self.name.is_none() && hello.role == Role::Server {
            self.deferred.push((link, ToScheduler::Hello(hello)));
        } else {
            self.take_report(now, link, hello);
            self.replay_deferred(now);
        }
    }

    /// Returns the servers' reports that are being held back until a worker reports.
    pub(super) fn held_reports(&self) -> impl Iterator<Item = (Link, &Hello)> {
        self.deferred.iter().filter_map(|(link, message)| match message {
            ToScheduler::Hello(hello) => Some((*link, hello)),
            _ => None,
        })
    }

    /// Refuses the servers whose reports are held back, so that they learn why they get no answer.
    /// They redial and report again.
    pub(super) fn refuse_held_reports(&mut self) {
        let reason = "it is left from an earlier job, of which no worker has reported";
        for (link, hello) in
            Vec::from_iter(self.held_reports().map(|(link, hello)| (link, hello.clone())))
        {
            self.deferred.retain(|(from, _)| *from != link);
            self.refuse(link, &hello, reason.into());
        }
    }

    /// Records a node's report, and asks the node for its key records. The first report starts the
    /// recovery, and turns the nodes that had already joined into waiting newcomers.
    pub(super) fn take_report(&mut self, now: Instant, link: Link, hello: Hello) {
        if let (Stage::Forming, Some(recovery_report)) = (&self.stage, &hello.recovery_report) {
            tracing::info!("a job is running already; recovering it from its nodes");
            let Roster { workers, servers, on_worker_loss, .. } = self.roster;
            let early =
                std::mem::replace(&mut self.roster, Roster::new(workers, servers, on_worker_loss));
            let report = |Member { link, hello, .. }| {
                (hello.incarnation, Report { link, hello, recalled: BTreeSet::new() })
            };
            let reports = early.members.into_values().map(report).collect();
            let records = BTreeMap::new();
            let recovery =
                Recovery { since: now, newest: recovery_report.job.clone(), reports, records };
            self.stage = Stage::Recovering(Box::new(recovery));
        }
        let Stage::Recovering(recovery) = &mut self.stage else { return };
        match hello.recovery_report.as_ref().map(|recovery_report| &recovery_report.job) {
            Some(job) if job.id != recovery.newest.id => {
                return self.refuse(link, &hello, FOREIGN_JOB.into());
            }
            Some(job) if job.epoch > recovery.newest.epoch => recovery.newest.clone_from(job),
            _ => {}
        }
        let recalled = recovery
            .reports
            .remove(&hello.incarnation)
            .map(|report| report.recalled)
            .unwrap_or_default();
        recovery.reports.insert(hello.incarnation, Report { link: Some(link), hello, recalled });
        self.actions.push(super::Action::Send(link, ToNode::View(View::Recovering)));
    }

    /// Resumes the job once every member has reported, or the heartbeat timeout has passed. Members
    /// that have not reported are lost, and a missing server fails the job.
    pub(super) fn finish_recovery(&mut self, now: Instant) {
        let Stage::Recovering(recovery) = &self.stage else { return };
        if now - recovery.since < recovery.newest.heartbeats.timeout
            && recovery.missing().next().is_some()
        {
            return;
        }
        let missing = Vec::from_iter(recovery.missing());
        let Stage::Recovering(recovery) = std::mem::replace(&mut self.stage, Stage::Running) else {
            return;
        };
        let Recovery { newest, reports, records, .. } = *recovery;
        self.set_shards(Shards::recovered(self.shape, newest.shards.clone()));
        self.registry.restore(records.into_values());
        self.restore_members(now, &newest, &reports, &missing);
        self.job = newest.id;
        self.heartbeats = newest.heartbeats;
        // The upper half of the epoch counts restarts. Raising it skips past any epoch that the
        // last scheduler gave to a node which has not reported.
        let last_epoch_before_restart = newest.epoch | u64::from(u32::MAX);
        self.epoch = last_epoch_before_restart.saturating_add(1);
        self.progress_at = now;

        let cause = || "it did not report to the restarted scheduler".to_owned();
        match missing.first() {
            Some(&node) if node.role == Role::Server => {
                self.end(now, Err(Failure::Lost { node, cause: cause() }))
            }
            _ => tracing::info!("recovered the job, with {} keys", self.registry.len()),
        }
        for node in missing {
            self.lose(now, node, cause());
        }
        // Members are connected first, so that they get the probes that a newcomer's claim sends.
        let (members, others): (Vec<_>, Vec<_>) =
            reports.into_values().partition(|report| report.hello.recovery_report.is_some());
        for Report { link, hello, .. } in members.into_iter().chain(others) {
            if let Some(link) = link {
                self.greet(now, link, hello);
            }
        }
        self.is_plan_due = true;
        self.announce();
        self.settle(now, None);
        self.replay_deferred(now);
    }

    /// Rebuilds the roster, and each worker's progress through the barriers, from `job` and the
    /// nodes' reports.
    fn restore_members(
        &mut self,
        now: Instant,
        job: &JobView,
        reports: &BTreeMap<u64, Report>,
        missing: &[NodeId],
    ) {
        let recovery_reports =
            || reports.values().filter_map(|report| report.hello.recovery_report.as_deref());
        let departed = BTreeSet::from_iter(
            recovery_reports().flat_map(|recovery_report| &recovery_report.departed),
        );
        for (node, holder) in
            job.holders().filter(|(_, holder)| holder.presence != Presence::Vacant)
        {
            let mut member = Member::recalled(now, node.role, holder);
            let recovery_report = reports
                .get(&holder.incarnation)
                .and_then(|report| report.hello.recovery_report.as_deref());
            if node.role == Role::Worker {
                let reached = recovery_report.and_then(|recovery_report| recovery_report.reached);
                let continues_on_loss = job.on_worker_loss == OnWorkerLoss::Continue;
                let skipped =
                    (holder.is_newcomer && continues_on_loss).then_some(BarrierId::END_OF_SETUP);
                self.barrier.pass(node.rank, reached.max(skipped).unwrap_or_default());
                member.is_joining = holder.is_newcomer && reached.is_none() && continues_on_loss;
                if member.is_gone {
                    self.registry.forget(node.rank);
                } else if missing.contains(&node) && departed.contains(&node.rank) {
                    // The worker has told a server that it is closing. It may have left just before
                    // the last scheduler died, and exited since.
                    member.closing_state = ClosingState::Left;
                } else {
                    member.closing_state = member.closing_state.max(
                        recovery_report
                            .map(|recovery_report| recovery_report.closing_state)
                            .unwrap_or_default(),
                    );
                }
            }
            self.roster.members.insert(node, member);
        }
    }
}
