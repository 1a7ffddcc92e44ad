//! Writes log lines to standard error, as text or JSON, each with its node's role and rank.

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

/// One node's log settings and line format. Clones share the rank, which is known only once the
/// node has joined.
#[derive(Debug, Clone, Default)]
pub struct Log {
    /// The node's role, or empty in a command that is not a node.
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

    /// Returns a log with the same format and verbosity, for another node.
    pub fn of(&self, NodeId { role, rank }: NodeId) -> Self {
        let rank = Arc::new(Mutex::new((role != Role::Scheduler).then_some(rank)));
        Self { role: role.name(), rank, ..*self }
    }

    /// Returns the program's `tracing` subscriber or, if it has none, a subscriber that writes to
    /// standard error. Users must learn what a node is waiting for even if nobody set up logging.
    pub fn dispatch(&self) -> Dispatch {
        let current = tracing::dispatcher::get_default(Dispatch::clone);
        // A worker may embed a scheduler and a server, whose lines must not carry the worker's
        // role.
        let is_for_other_role =
            current.downcast_ref::<Self>().is_some_and(|log| log.role != self.role);
        if !current.is::<NoSubscriber>() && !is_for_other_role {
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

    /// Adds the rank to later lines, including the lines of the command that runs this node.
    pub(crate) fn note_rank(&self, rank: u32) {
        *self.rank.lock() = Some(rank);
        tracing::dispatcher::get_default(|current| {
            if let Some(outer) = current.downcast_ref::<Self>().filter(|log| log.role == self.role)
            {
                *outer.rank.lock() = Some(rank);
            }
        });
    }

    /// Formats one log line, including its newline.
    pub fn line(&self, level: Level, message: &str) -> String {
        let mut time = String::new();
        let role = self.role;
        let rank = *self.rank.lock();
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
        // Line breaks are escaped, so that text from a peer cannot pass for a log line of its own.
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
