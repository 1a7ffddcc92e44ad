//! A restarted scheduler rebuilds its job from what the nodes remember.
//!
//! It decides nothing until every server of the newest map has reported. One that has not may know
//! of a newer map, under which it committed rounds alone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use gradmill_common::error::Failure;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::node::{NodeId, Role};
use gradmill_proto::control::{Hello, KeyRecord, Mark, Standing, ToNode, ToScheduler, View, Wait};
use gradmill_proto::data::KeyId;
use gradmill_proto::job::{Job, Presence};

use super::{FOREIGN_JOB, Scheduler, Stage};
use crate::roster::{Link, Member, Roster};
use crate::shards::Shards;

#[derive(Debug)]
pub(super) struct Recovery {
    since: Instant,
    newest: Job,
    /// By incarnation. Newcomers wait here too.
    reports: BTreeMap<u64, Report>,
    records: BTreeMap<KeyId, KeyRecord>,
}

#[derive(Debug)]
struct Report {
    link: Option<Link>,
    hello: Hello,
    recalled: BTreeSet<KeyId>,
}

impl Recovery {
    fn missing(&self) -> impl Iterator<Item = NodeId> {
        let is_whole = |Report { hello, recalled, .. }: &Report| {
            hello.memory.as_ref().is_none_or(|memory| recalled.len() >= memory.keys)
        };
        let awaited = self.newest.holders().filter(move |(_, holder)| {
            holder.presence == Presence::Present
                && !self.reports.get(&holder.incarnation).is_some_and(is_whole)
        });
        awaited.map(|(node, _)| node)
    }

    pub(super) fn wait(&self, now: Instant) -> Wait {
        let (waiting, awaited) = (vec![NodeId::SCHEDULER], self.missing().collect());
        Wait { waiting, awaited, what: "its recovery".into(), duration: now - self.since }
    }

    pub(super) fn disconnect(&mut self, link: Link) {
        self.reports
            .values_mut()
            .for_each(|report| report.link = report.link.filter(|&own| own != link));
    }

    /// Returns whether the link is that of a report.
    pub(super) fn hear(&mut self, link: Link, message: &ToScheduler) -> bool {
        let Some(report) = self.reports.values_mut().find(|report| report.link == Some(link))
        else {
            return false;
        };
        if let ToScheduler::Recall(records) = message {
            report.recalled.extend(records.iter().map(|record| record.id));
            records.iter().for_each(|record| record.clone().merge_into(&mut self.records));
        }
        true
    }
}

impl Scheduler {
    /// A node of a running job has reached a scheduler that is waiting for a new job to form.
    ///
    /// A server may have outlived its job. So unless the job has a name, the server's report is
    /// held until a worker shows that the job still runs.
    pub(super) fn hear_of_earlier_job(&mut self, now: Instant, link: Link, hello: Hello) {
        if self.name.is_none() && hello.role == Role::Server {
            self.deferred.push((link, ToScheduler::Hello(hello)));
        } else {
            self.take_report(now, link, hello);
            self.replay(now);
        }
    }

    pub(super) fn held_reports(&self) -> impl Iterator<Item = (Link, &Hello)> {
        self.deferred.iter().filter_map(|(link, message)| match message {
            ToScheduler::Hello(hello) => Some((*link, hello)),
            _ => None,
        })
    }

    /// Tells those servers why they get no answer. They report again.
    pub(super) fn refuse_held_reports(&mut self) {
        let reason = "it is left from an earlier job, of which no worker has reported";
        for (link, hello) in
            Vec::from_iter(self.held_reports().map(|(link, hello)| (link, hello.clone())))
        {
            self.deferred.retain(|(from, _)| *from != link);
            self.refuse(link, &hello, reason.into());
        }
    }

    pub(super) fn take_report(&mut self, now: Instant, link: Link, hello: Hello) {
        if let (Stage::Forming, Some(memory)) = (&self.stage, &hello.memory) {
            tracing::info!("a job is running already; recovering it from its nodes");
            let Roster { workers, servers, on_worker_loss, .. } = self.roster;
            let early =
                std::mem::replace(&mut self.roster, Roster::new(workers, servers, on_worker_loss));
            let report = |Member { link, hello, .. }| {
                (hello.incarnation, Report { link, hello, recalled: BTreeSet::new() })
            };
            let (reports, records) =
                (early.members.into_values().map(report).collect(), BTreeMap::new());
            let recovery = Recovery { since: now, newest: memory.job.clone(), reports, records };
            self.stage = Stage::Recovering(Box::new(recovery));
        }
        let Stage::Recovering(recovery) = &mut self.stage else { return };
        match hello.memory.as_ref().map(|memory| &memory.job) {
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

    /// Goes on with the job once all have reported, or have had their time.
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
        (self.job, self.heartbeats) = (newest.id, newest.heartbeats);
        // Past any that the last scheduler gave to a node which has not reported.
        self.epoch = (newest.epoch | u64::from(u32::MAX)).saturating_add(1);
        self.progress_at = now;

        let cause = || "it did not report to the restarted scheduler".to_owned();
        match missing.first() {
            Some(&node) if node.role == Role::Server => {
                self.end(now, Err(Failure::Lost { node, cause: cause() }))
            }
            _ => tracing::info!("recovered the job, with {} keys", self.registry.len()),
        }
        missing.into_iter().for_each(|node| self.lose(now, node, cause()));
        // Members first, as a newcomer's claim has them probed.
        let (members, others): (Vec<_>, Vec<_>) =
            reports.into_values().partition(|report| report.hello.memory.is_some());
        for Report { link, hello, .. } in members.into_iter().chain(others) {
            link.into_iter().for_each(|link| self.greet(now, link, hello.clone()));
        }
        self.is_plan_due = true;
        self.announce();
        self.settle(now, None);
        self.replay(now);
    }

    fn restore_members(
        &mut self,
        now: Instant,
        job: &Job,
        reports: &BTreeMap<u64, Report>,
        missing: &[NodeId],
    ) {
        let memories = || reports.values().filter_map(|report| report.hello.memory.as_deref());
        let departed = BTreeSet::from_iter(memories().flat_map(|memory| &memory.departed));
        for (node, holder) in job.holders().filter(|(_, each)| each.presence != Presence::Vacant) {
            let mut member = Member::recalled(now, node.role, holder);
            let memory =
                reports.get(&holder.incarnation).and_then(|report| report.hello.memory.as_deref());
            if node.role == Role::Worker {
                let reached = memory.and_then(|memory| memory.reached);
                let goes_on = job.on_worker_loss == OnWorkerLoss::Continue;
                let skipped = (holder.is_newcomer && goes_on).then_some(Mark::END_OF_SETUP);
                self.barrier.pass(node.rank, reached.max(skipped).unwrap_or_default());
                member.is_joining = holder.is_newcomer && reached.is_none() && goes_on;
                if member.gone {
                    self.registry.forget(node.rank);
                } else if missing.contains(&node) && departed.contains(&node.rank) {
                    // It may have left in the last scheduler's last moment, and exited.
                    member.standing = Standing::Left;
                } else {
                    member.standing = member
                        .standing
                        .max(memory.map(|memory| memory.standing).unwrap_or_default());
                }
            }
            self.roster.members.insert(node, member);
        }
    }
}
