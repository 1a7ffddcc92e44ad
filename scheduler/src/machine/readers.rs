//! Serves readers. A reader follows the job but is not a member, so neither its requests nor its
//! failures change the job.

use std::time::Instant;

use gradmill_common::node::NodeId;
use gradmill_proto::control::{Answer, Hello, SchedulerRequest, ToNode, ToScheduler, View};

use super::{Action, Scheduler};
use crate::roster::Link;

impl Scheduler {
    pub(super) fn greet_reader(&mut self, link: Link, hello: &Hello) {
        if let Err(reason) = self.check_job_name(hello) {
            return self.refuse(link, hello, reason);
        }
        tracing::debug!("a reader is connected: {}", hello.process.escape_debug());
        self.readers.insert(link);
        self.actions.push(Action::Send(link, ToNode::View(self.view(NodeId::READER))));
    }

    pub(super) fn hear_reader(&mut self, now: Instant, link: Link, message: ToScheduler) {
        let reply = match message {
            ToScheduler::Heartbeat(_) => ToNode::HeartbeatReply(self.heartbeat_reply(now)),
            ToScheduler::Request { id, request: SchedulerRequest::ListKeys { from } } => {
                ToNode::Answer { id, answer: Answer::Listed(self.registry.list(from)) }
            }
            // A reader's failure ends only that reader. If the job has ended, the reader has
            // already been sent the verdict, which is the better explanation.
            ToScheduler::Request { request: SchedulerRequest::Fail(failure), .. }
                if self.verdict().is_none() =>
            {
                ToNode::View(View::Failed(failure))
            }
            ToScheduler::Request { .. }
            | ToScheduler::Hello(_)
            | ToScheduler::Recall(_)
            | ToScheduler::Figures(_) => return,
            ToScheduler::Bye => {
                self.readers.remove(&link);
                return self.actions.push(Action::Close(link));
            }
        };
        self.actions.push(Action::Send(link, reply));
    }
}
