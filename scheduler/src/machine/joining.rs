//! Decides which processes are let into the job: while it forms, when a member reconnects, and when
//! a newcomer wants a vacant rank or the rank of a node that is gone.

use std::time::{Duration, Instant};

use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::node::{NodeId, Role};
use gradmill_net::config::{Setting, var};
use gradmill_proto::control::{BarrierId, ClosingState, Hello, KeyRecord, ToNode, View};
use gradmill_proto::job::JobView;
use gradmill_proto::status::Verdict;

use super::{Action, FOREIGN_JOB, Scheduler, Stage};
use crate::roster::{Link, Member, Roster, Size};
use crate::shards::Shards;

/// How long the holder of a claimed rank has to answer a probe. This is longer than the pause
/// before a redial, so a holder that is only reconnecting keeps its rank.
const PROBE_WAIT: Duration = Duration::from_millis(750);

/// A newcomer's pending request for a rank in the running job.
#[derive(Debug)]
pub(super) struct Claim {
    pub(super) link: Link,
    hello: Hello,
    since: Instant,
}

impl Scheduler {
    /// Handles a `Hello` from a server or worker, which may be new, reconnecting, or reporting from
    /// an earlier scheduler's job.
    pub(super) fn greet(&mut self, now: Instant, link: Link, hello: Hello) {
        let known = self.roster.find(&hello);
        let is_ours =
            hello.recovery_report.as_ref().is_some_and(|report| report.job.id == self.job);
        // A process that was in this job but is not in the roster has been replaced.
        let is_lost = known.map_or(is_ours, |node| self.roster.members[&node].is_lost());
        match (&self.stage, known) {
            (Stage::Running | Stage::Ended { verdict: Verdict { failure: None, .. }, .. }, _)
                if is_lost =>
            {
                self.turn_away(link, ToNode::View(View::Expelled("it was given up as lost".into())))
            }
            (_, Some(node)) => self.welcome(now, link, node, hello),
            _ if let Err(reason) = self.check_settings(&hello) => self.refuse(link, &hello, reason),
            (Stage::Forming, _) if hello.recovery_report.is_some() => {
                self.hear_of_earlier_job(now, link, hello)
            }
            (Stage::Recovering(_), _) => self.take_report(now, link, hello),
            (Stage::Ended { .. }, _) => self.refuse(link, &hello, "the job has ended".into()),
            _ if hello.recovery_report.is_some() => self.refuse(link, &hello, FOREIGN_JOB.into()),
            (Stage::Running, _) if self.takes_newcomers(hello.role) => self.claim(now, link, hello),
            (Stage::Forming, _) if self.is_extra(&hello) => {
                let missing = self.roster.missing().collect();
                self.actions.push(Action::Send(link, ToNode::View(View::Forming { missing })));
                self.claim(now, link, hello);
            }
            _ => self.admit(now, link, hello),
        }
    }

    /// Checks that the node's `GRADMILL_JOB` matches the scheduler's. A new node may leave it
    /// unset, but a node that has been in a job is checked by the name of that job.
    pub(super) fn check_job_name(&self, hello: &Hello) -> Result<(), String> {
        let theirs = match &hello.recovery_report {
            Some(report) => &report.job.name,
            None if hello.job_name.is_some() => &hello.job_name,
            None => return Ok(()),
        };
        if *theirs == self.name {
            return Ok(());
        }
        let show = |name: &Option<String>| {
            name.as_ref().map_or("not set".into(), |name| format!("{name:?}"))
        };
        Err(format!(
            "its {} is {}, but the scheduler's is {}",
            var::JOB.name,
            show(theirs),
            show(&self.name)
        ))
    }

    /// Checks that the node agrees with the scheduler on the job's name, sizes and policies. What a
    /// node remembers of its job takes precedence over its own settings.
    fn check_settings(&self, hello: &Hello) -> Result<(), String> {
        fn check<T: PartialEq + std::fmt::Display>(
            setting: Setting,
            theirs: Option<T>,
            ours: T,
        ) -> Result<(), String> {
            let Some(theirs) = theirs.filter(|theirs| *theirs != ours) else { return Ok(()) };
            Err(format!("its {} is {theirs}, but the scheduler's is {ours}", setting.name))
        }
        self.check_job_name(hello)?;
        let job = hello.recovery_report.as_ref().map(|report| &report.job);
        let Roster { workers, servers, .. } = self.roster;
        let copies = |is_replicated: bool| 1 + u32::from(is_replicated);
        let counts = [
            (var::NUM_WORKERS, job.map(|job| job.first_workers), hello.num_workers, workers.first),
            (var::NUM_SERVERS, job.map(|job| job.first_servers), hello.num_servers, servers.first),
            (var::MAX_WORKERS, job.map(JobView::max_workers), hello.max_workers, workers.max),
            (var::MAX_SERVERS, job.map(JobView::max_servers), hello.max_servers, servers.max),
            (
                var::REPLICAS,
                job.map(|job| copies(job.is_replicated)),
                hello.replicas,
                copies(self.shape.is_replicated),
            ),
        ];
        for (setting, remembered, given, ours) in counts {
            check(setting, remembered.or(given), ours)?;
        }
        check(
            var::ON_WORKER_LOSS,
            job.map(|job| job.on_worker_loss).or(hello.on_worker_loss),
            self.roster.on_worker_loss,
        )
    }

    /// Gives a process one of the ranks that the job starts with, or refuses it.
    fn admit(&mut self, now: Instant, link: Link, hello: Hello) {
        match self.roster.admit(now, hello.clone(), !matches!(self.stage, Stage::Forming)) {
            Ok(node) => {
                self.progress_at = now;
                self.welcome(now, link, node, hello);
            }
            Err(reason) => self.refuse(link, &hello, reason),
        }
    }

    /// Connects a member on `link` and tells it the state of the job. Starts the job if this was
    /// the last node that it waited for.
    fn welcome(&mut self, now: Instant, link: Link, node: NodeId, hello: Hello) {
        tracing::debug!("{node} is connected: {}", hello.process.escape_debug());
        if let Some(previous) = self.roster.connect(now, node, link) {
            self.actions.push(Action::Close(previous));
        }
        if let Some(member) = self.roster.members.get_mut(&node) {
            member.hello.process = hello.process;
            member.hello.memory_limit = hello.memory_limit;
        }
        self.dashboard.forget(node);
        if node.role == Role::Server {
            for batch in KeyRecord::in_batches(self.registry.records()) {
                self.send(node, ToNode::Keep(batch));
            }
        }
        if matches!(self.stage, Stage::Forming) && self.roster.missing().next().is_none() {
            tracing::debug!("all nodes have joined");
            let servers =
                self.roster.of_role(Role::Server).map(|(rank, server)| (rank, &server.hello));
            self.set_shards(Shards::new(self.shape, &Vec::from_iter(servers)));
            self.stage = Stage::Running;
            self.announce();
            self.replay_deferred(now);
        } else {
            self.send(node, ToNode::View(self.view(node)));
        }
    }

    pub(super) fn refuse(&mut self, link: Link, hello: &Hello, reason: String) {
        // A member of a running job keeps redialling, so its refusal is logged only once.
        if hello.recovery_report.is_none() || self.refused.insert(hello.incarnation) {
            tracing::warn!("refused a {} ({}): {reason}", hello.role, hello.process.escape_debug());
        }
        self.turn_away(link, ToNode::Refusal(reason));
    }

    /// Sends a last message on `link`, and closes it.
    pub(super) fn turn_away(&mut self, link: Link, message: ToNode) {
        self.actions.extend([Action::Send(link, message), Action::Close(link)]);
    }

    /// Returns whether the job's settings let it survive the loss of a node of `role`.
    pub(super) fn is_replaceable(&self, role: Role) -> bool {
        match role {
            Role::Worker => self.roster.on_worker_loss != OnWorkerLoss::Fail,
            Role::Server => self.shape.is_replicated,
            Role::Scheduler => false,
        }
    }

    /// Returns whether a new node of `role` may claim a rank in the running job. Even a job without
    /// replicas takes a server while it has a free rank, such as one that a drain has freed.
    fn takes_newcomers(&self, role: Role) -> bool {
        let staying = self
            .roster
            .of_role(role)
            .filter(|(_, member)| member.closing_state != ClosingState::Left);
        let has_free_rank = staying.filter(|(_, member)| !member.is_gone).count()
            < self.roster.servers.max as usize;
        self.is_replaceable(role) || (role == Role::Server && has_free_rank)
    }

    /// Returns whether the job will start without this node, but has room for it afterwards.
    fn is_extra(&self, hello: &Hello) -> bool {
        let Size { first, max } = self.roster.size_of(hello.role);
        match hello.rank {
            Some(rank) => (first..max).contains(&rank),
            None => max > first && self.roster.missing().all(|node| node.role != hello.role),
        }
    }

    /// Queues a newcomer's claim, and probes the holders of the ranks that it could take.
    fn claim(&mut self, now: Instant, link: Link, hello: Hello) {
        for node in Vec::from_iter(self.claimed_members(&hello).map(|(node, _)| node)) {
            self.send(node, ToNode::Probe);
        }
        self.claims.retain(|claim| claim.hello.incarnation != hello.incarnation);
        self.claims.push(Claim { link, hello, since: now });
        self.settle_claims(now);
    }

    /// Returns the members whose rank the sender of `hello` could take: the holder of the rank that
    /// it asks for, or every member of its role if it asks for none.
    fn claimed_members(&self, hello: &Hello) -> impl Iterator<Item = (NodeId, &Member)> {
        let role = hello.role;
        let wanted = hello.rank;
        let members = self
            .roster
            .of_role(role)
            .filter(move |(rank, _)| wanted.is_none_or(|wanted| wanted == *rank));
        members.map(move |(rank, member)| (NodeId { role, rank }, member))
    }

    /// Decides the pending claims. A newcomer gets a free rank if there is one, or else the rank of
    /// a holder that has not answered its probe in [`PROBE_WAIT`]. Otherwise it is refused.
    pub(super) fn settle_claims(&mut self, now: Instant) {
        if matches!(self.stage, Stage::Forming) {
            return;
        }
        for claim in std::mem::take(&mut self.claims) {
            let Hello { role, rank: wanted_rank, preferred_rank, .. } = claim.hello;
            let wanted = || self.claimed_members(&claim.hello);
            let may_reuse_rank =
                role == Role::Server || self.roster.on_worker_loss == OnWorkerLoss::Continue;
            let has_left =
                |member: &Member| may_reuse_rank && member.closing_state == ClosingState::Left;
            let is_free =
                |member: &Member| member.is_lost() || (has_left(member) && member.link.is_none());
            // A member that has left but is still connected may be just about to exit.
            let may_be_freed = wanted().any(|(_, member)| has_left(member));
            let free = wanted().filter(|(_, member)| is_free(member)).map(|(node, _)| node);
            let ranks = (0..self.roster.size_of(role).max).map(|rank| NodeId { role, rank });
            let vacant = ranks.filter(|node| {
                wanted_rank.is_none_or(|rank| rank == node.rank)
                    && !self.roster.members.contains_key(node)
            });
            let free = free
                .chain(vacant)
                .min_by_key(|node| (Some(node.rank) != preferred_rank, node.rank));
            let silent = wanted().filter(|(_, member)| {
                member.closing_state != ClosingState::Left
                    && member.heard_at <= claim.since
                    && self.is_replaceable(role)
            });
            let silent = silent.min_by_key(|(_, member)| member.heard_at).map(|(node, _)| node);
            let cause = "it missed a probe when another claimed its rank";
            match (free, silent) {
                _ if !matches!(self.stage, Stage::Running) => {
                    self.greet(now, claim.link, claim.hello)
                }
                (Some(node), _) => self.grant_claim(now, node, claim),
                _ if (silent.is_some() || may_be_freed) && now - claim.since < PROBE_WAIT => {
                    self.claims.push(claim)
                }
                // No rank is available, so `admit` refuses the newcomer and gives the reason.
                (None, None) => self.admit(now, claim.link, claim.hello),
                (None, Some(node))
                    if self.can_spare(node)
                        || (node.role == Role::Worker && self.barrier.has_left_setup()) =>
                {
                    self.expel(now, node, cause.into());
                    self.grant_claim(now, node, claim);
                }
                (None, Some(node)) => {
                    self.lose(now, node, cause.into());
                    self.greet(now, claim.link, claim.hello);
                }
            }
        }
    }

    /// Makes the newcomer the holder of the rank `node`.
    fn grant_claim(&mut self, now: Instant, node: NodeId, Claim { link, hello, .. }: Claim) {
        let verb = if self.roster.members.contains_key(&node) { "is back" } else { "has joined" };
        tracing::info!("{node} {verb}, as {}", hello.process.escape_debug());
        let is_joining =
            node.role == Role::Worker && self.roster.on_worker_loss == OnWorkerLoss::Continue;
        let member = Member::newcomer(now, hello.clone(), is_joining);
        self.roster.members.insert(node, member);
        self.progress_at = now;
        self.next_epoch();
        match node.role {
            Role::Server => self.rebalance(),
            // The newcomer skips the barriers of its script's setup, because the job does not wait
            // for it there.
            _ if is_joining => self.barrier.pass(node.rank, BarrierId::END_OF_SETUP),
            _ => {}
        }
        self.welcome(now, link, node, hello);
        self.settle(now, None);
    }
}
