//! Forwards a node's output, with the node's name on each line.

use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::thread::{self, JoinHandle};

use gradmill_net::log::Log;
use serde_json::{Map, Value};

use crate::{NodeId, Role};

/// A longer line is split, so that output without line ends cannot fill the memory.
const MAX_LINE_BYTES: usize = 1 << 20;

/// How a line is labelled with its node's name.
pub(super) enum Label {
    /// Each line starts with this text.
    Prefix(String),
    /// A line that is a JSON object passes unchanged. Any other line, such as one of a traceback,
    /// becomes the message of a JSON log record.
    Json(Log),
}

impl Label {
    pub(super) fn prefix(node: NodeId) -> Self {
        Self::Prefix(if node.role == Role::Scheduler {
            "[scheduler] ".into()
        } else {
            format!("[{node}] ")
        })
    }

    fn apply(&self, line: &[u8]) -> Vec<u8> {
        match self {
            Self::Prefix(prefix) => [prefix.as_bytes(), line].concat(),
            Self::Json(_) if serde_json::from_slice::<Map<String, Value>>(line).is_ok() => {
                line.into()
            }
            Self::Json(log) => {
                log.line(tracing::Level::INFO, String::from_utf8_lossy(line).trim_end()).into()
            }
        }
    }
}

/// Returns a pipe for a node to write to, and a thread that labels each line and copies it to
/// `sink` until the pipe closes.
pub(super) fn labelled(
    label: Label,
    sink: impl Write + Send + 'static,
) -> io::Result<(PipeWriter, JoinHandle<()>)> {
    let (reader, writer) = io::pipe()?;
    let copy = move || copy(&label, BufReader::new(reader), sink);
    Ok((writer, thread::Builder::new().name("gm-output".into()).spawn(copy)?))
}

fn copy(label: &Label, mut source: impl BufRead, mut sink: impl Write) {
    let mut line = Vec::new();
    // Write errors are ignored, so that the job continues even if nobody reads the launcher's
    // output.
    let mut emit = |line: &mut Vec<u8>| {
        let _ = sink.write_all(&label.apply(line)).and_then(|()| sink.flush());
        line.clear();
    };
    while let Ok(bytes @ [_, ..]) = source.fill_buf() {
        for &byte in bytes {
            // A progress bar redraws itself after a carriage return, and never ends its line.
            if line.last() == Some(&b'\r') && byte != b'\n' {
                emit(&mut line);
            }
            line.push(byte);
            if byte != b'\n' && line.len() >= MAX_LINE_BYTES {
                line.push(b'\n');
            }
            if line.last() == Some(&b'\n') {
                emit(&mut line);
            }
        }
        let length = bytes.len();
        source.consume(length);
    }
    if !line.is_empty() {
        line.push(b'\n');
        emit(&mut line);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_kind_of_line_gets_the_prefix_once() {
        let mut output = Vec::new();
        super::copy(
            &super::Label::Prefix("> ".into()),
            &b"a\n\nb\r\n1%\r2%\r\xff"[..],
            &mut output,
        );
        assert_eq!(output, b"> a\n> \n> b\r\n> 1%\r> 2%\r> \xff\n");
    }
}
