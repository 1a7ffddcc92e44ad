//! Log lines on standard error, as text or JSON, each with its node's role and rank.

use std::fmt;
use std::sync::Arc;

use gradmill_common::node::{NodeId, Role};
use parking_lot::Mutex;
use serde::Serialize;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

/// How one node logs. Clones share its rank.
#[derive(Debug, Clone, Default)]
pub struct Log {
    /// Blank in a command that is no node.
    role: &'static str,
    rank: Arc<Mutex<Option<u32>>>,
    verbosity: u8,
    /// Whether each line is a JSON object.
    pub is_json: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    time: &'a str,
    level: &'a str,
    role: &'a str,
    rank: Option<u32>,
    message: &'a str,
}

impl Log {
    pub(crate) fn new(role: &'static str, verbosity: u8, is_json: bool) -> Self {
        Self { role, rank: Arc::default(), verbosity, is_json }
    }

    /// In the same format, for another node.
    pub fn of(&self, NodeId { role, rank }: NodeId) -> Self {
        let rank = Arc::new(Mutex::new((role != Role::Scheduler).then_some(rank)));
        Self { role: role.name(), rank, ..*self }
    }

    /// The program's `tracing` subscriber or, if it has none, one that writes to standard error: a
    /// wait must not be silent just because nobody set up logging.
    pub fn dispatch(&self) -> Dispatch {
        let current = tracing::dispatcher::get_default(Dispatch::clone);
        // A worker may embed a scheduler and a server.
        let is_anothers = current.downcast_ref::<Self>().is_some_and(|log| log.role != self.role);
        if !current.is::<NoSubscriber>() && !is_anothers {
            return current;
        }
        let level = [Level::INFO, Level::DEBUG, Level::TRACE][usize::from(self.verbosity.min(2))];
        let stderr = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .log_internal_errors(false)
            .event_format(self.clone());
        let ours = Targets::new().with_target("gradmill", level);
        Dispatch::new(tracing_subscriber::registry().with(ours).with(stderr))
    }

    /// Puts the rank on later lines, also on those of the command that runs this node.
    pub(crate) fn note_rank(&self, rank: u32) {
        *self.rank.lock() = Some(rank);
        tracing::dispatcher::get_default(|current| {
            if let Some(outer) = current.downcast_ref::<Self>().filter(|log| log.role == self.role)
            {
                *outer.rank.lock() = Some(rank);
            }
        });
    }

    /// One line, with its end.
    pub fn line(&self, level: Level, message: &str) -> String {
        let (mut time, role, rank) = (String::new(), self.role, *self.rank.lock());
        let _a_string_takes_all = SystemTime.format_time(&mut Writer::new(&mut time));
        if self.is_json {
            let level = &level.as_str().to_lowercase();
            let line = Line { time: &time, level, role, rank, message };
            return serde_json::to_string(&line).unwrap_or_default() + "\n";
        }
        let node = match rank {
            Some(rank) => format!("{role} {rank}: "),
            None if role.is_empty() => String::new(),
            None => format!("{role}: "),
        };
        // What a peer has said must not pass for a line of its own.
        format!("{time} {level:>5} {node}{}\n", message.replace('\n', "\\n").replace('\r', "\\r"))
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, DefaultFields> for Log {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, DefaultFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        writer.write_str(&self.line(*event.metadata().level(), &message))
    }
}
