//! Passes a node's output on, with the node's name before each line.

use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::thread::{self, JoinHandle};

/// A longer line is broken, so that output without line ends cannot fill the memory.
const MAX_LINE_BYTES: usize = 1 << 20;

/// A pipe for a node to write to, and the thread that copies it to `sink` until it closes.
pub(super) fn prefixed(
    prefix: String,
    sink: impl Write + Send + 'static,
) -> io::Result<(PipeWriter, JoinHandle<()>)> {
    let (reader, writer) = io::pipe()?;
    let copy = move || copy(&prefix, BufReader::new(reader), sink);
    Ok((writer, thread::Builder::new().name("gm-output".into()).spawn(copy)?))
}

fn copy(prefix: &str, mut source: impl BufRead, mut sink: impl Write) {
    let mut line = prefix.as_bytes().to_vec();
    // If nobody reads our output any more, the job still goes on.
    let mut emit = |line: &mut Vec<u8>| {
        let _unread = sink.write_all(line).and_then(|()| sink.flush());
        line.truncate(prefix.len());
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
    if line.len() > prefix.len() {
        line.push(b'\n');
        emit(&mut line);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_kind_of_line_gets_the_prefix_once() {
        let mut output = Vec::new();
        super::copy("> ", &b"a\n\nb\r\n1%\r2%\r\xff"[..], &mut output);
        assert_eq!(output, b"> a\n> \n> b\r\n> 1%\r> 2%\r> \xff\n");
    }
}
